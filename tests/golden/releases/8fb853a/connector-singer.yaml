shown:
  script: '{"discover": [{"streams": [{"tap_stream_id": "t", "stream": "t", "schema": {"properties": {"id": {"type": "integer"}, "name": {"type": ["null", "string"]}, "seen": {"type": "integer"}}}, "metadata": [{"breadcrumb": [], "metadata": {"valid-replication-keys": ["seen"]}}]}]}], "read": [{"type": "SCHEMA", "stream": "t", "schema": {"properties": {"id": {"type": "integer"}, "name": {"type": ["null", "string"]}, "seen": {"type": "integer"}}}, "key_properties": ["id"]}, {"type": "RECORD", "stream": "t", "record": {"id": 1, "name": "ada", "seen": 1}}, {"type": "STATE", "value": {"seen": 1}}, {"rewrite": {"refresh_token": "rotated-token", "migrated": true}}]}'
folder:
  files:
    openetl.yaml: |-
      {
       "pipelines": [
        {
         "id": "p",
         "source": {
          "adapter_id": "singer",
          "config": {
           "command": [
            "./connector"
           ],
           "streams": [
            "t"
           ],
           "settings": {
            "refresh_token": "first-token"
           }
          },
          "transform": [
           {
            "type": "uppercase",
            "options": {
             "field": "name"
            }
           }
          ]
         },
         "target": {
          "adapter_id": "sqlite",
          "config": {
           "path": "warehouse.db",
           "table": "t"
          }
         },
         "cdc": {}
        }
       ]
      }
    steps.py: |
      import os


      def interrupt(progress):
          if progress["extracted_count"] > int(os.environ.get("INTERRUPT_AFTER", 10**9)):
              raise KeyboardInterrupt


      def double(row):
          return {**row, "doubled": row["amount"] * 2}


      def keep(rows):
          return rows
  sqlite:
    .openetl/store.db: |-
      PRAGMA journal_mode = wal;
      PRAGMA user_version = 1;
      BEGIN TRANSACTION;
      CREATE TABLE entries (space TEXT, key TEXT, value, PRIMARY KEY (space, key));
      INSERT INTO "entries" VALUES('connector-config/1/b7eab020853337a77f5adec9','["refresh_token"]','"rotated-token"');
      INSERT INTO "entries" VALUES('connector-config/1/087cb672698f36ee321f13e8','["migrated"]','true');
      COMMIT;
    warehouse.db: |-
      PRAGMA journal_mode = delete;
      PRAGMA user_version = 0;
      BEGIN TRANSACTION;
      CREATE TABLE "_openetl_state" (table_name TEXT, pipeline TEXT, incarnation TEXT NOT NULL, state TEXT NOT NULL, PRIMARY KEY (table_name, pipeline));
      INSERT INTO "_openetl_state" VALUES('t','p','_openetl_mark_56b94aacd3d7','{"version":1,"pipeline":"p","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["id"],"stamp":null,"read_at":"2027-01-01T10:50:20+00:00","window":null,"source_key":[],"load_id":"5d1f98265c154c0f940129e10f56deda","synced_at":"2027-01-01T10:50:20+00:00","progress":{"fingerprint":"6db8b555d908da9429b1cb61","watermark":null,"pending":null,"newest":null,"position":{"version":1,"state":"{\"seen\":1}","is_behind":false,"rows":"4de863d80e98ea558722ccf6e5dd5793acb5a1a0639c73826a222e372edeb380"},"columns":"/////+AAAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAMAAAB4AAAAOAAAAAQAAACk////AAABAhAAAAAYAAAABAAAAAAAAAAEAAAAc2VlbgAAAACY////AAAAAUAAAADU////AAABBRAAAAAcAAAABAAAAAAAAAAEAAAAbmFtZQAAAAAEAAQABAAAABAAFAAIAAYABwAMAAAAEAAQAAAAAAABAhAAAAAcAAAABAAAAAAAAAACAAAAaWQAAAgADAAIAAcACAAAAAAAAAFAAAAAAAAAAA==","identity":null},"partition_column":null,"version_column":"seen","multiplies":false,"steps":"0a2e5c82695577b1cbe2c278","masks":{},"found_columns":{}}');
      CREATE TABLE "t" ("id" BIGINT NOT NULL, "name" TEXT, "seen" BIGINT, PRIMARY KEY ("id"));
      INSERT INTO "t" VALUES(1,'ADA',1);
      CREATE INDEX _openetl_mark_56b94aacd3d7 ON "t" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server: null
