shown:
  script: '{"discover": [{"type": "CATALOG", "catalog": {"streams": [{"name": "t", "json_schema": {"type": "object", "properties": {"id": {"type": "integer"}, "name": {"type": ["null", "string"]}, "seen": {"type": "integer"}}}, "supported_sync_modes": ["full_refresh", "incremental"], "source_defined_cursor": true, "source_defined_primary_key": [["id"]], "default_cursor_field": ["seen"]}]}}], "read": [{"type": "CONTROL", "control": {"type": "CONNECTOR_CONFIG", "emitted_at": 1, "connectorConfig": {"config": {"refresh_token": "rotated-token", "migrated": true}}}}, {"type": "RECORD", "record": {"stream": "t", "data": {"id": 1, "name": "ada", "seen": 1}, "emitted_at": 1}}, {"type": "STATE", "state": {"type": "STREAM", "stream": {"stream_descriptor": {"name": "t"}, "stream_state": {"seen": 1}}}}]}'
folder:
  files:
    openetl.yaml: |-
      {
       "pipelines": [
        {
         "id": "p",
         "source": {
          "adapter_id": "airbyte",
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
      INSERT INTO "_openetl_state" VALUES('t','p','_openetl_mark_6da160760db4','{"version":1,"pipeline":"p","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["id"],"stamp":null,"read_at":"2027-01-01T10:50:18+00:00","window":null,"source_key":[],"load_id":"a33a244088d5478996adbc97bd207d18","synced_at":"2027-01-01T10:50:18+00:00","progress":{"fingerprint":"53f9f9e51d17bcbcff931903","watermark":null,"pending":null,"newest":null,"position":{"version":1,"state":"[{\"type\":\"STREAM\",\"stream\":{\"stream_descriptor\":{\"name\":\"t\"},\"stream_state\":{\"seen\":1}}}]","is_behind":false,"rows":"4de863d80e98ea558722ccf6e5dd5793acb5a1a0639c73826a222e372edeb380"},"columns":"/////+AAAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAMAAAB4AAAAOAAAAAQAAACk////AAABAhAAAAAYAAAABAAAAAAAAAAEAAAAc2VlbgAAAACY////AAAAAUAAAADU////AAABBRAAAAAcAAAABAAAAAAAAAAEAAAAbmFtZQAAAAAEAAQABAAAABAAFAAIAAYABwAMAAAAEAAQAAAAAAABAhAAAAAcAAAABAAAAAAAAAACAAAAaWQAAAgADAAIAAcACAAAAAAAAAFAAAAAAAAAAA==","identity":null},"partition_column":null,"version_column":"seen","multiplies":false,"steps":"0a2e5c82695577b1cbe2c278","masks":{},"found_columns":{}}');
      CREATE TABLE "t" ("id" BIGINT NOT NULL, "name" TEXT, "seen" BIGINT, PRIMARY KEY ("id"));
      INSERT INTO "t" VALUES(1,'ADA',1);
      CREATE INDEX _openetl_mark_6da160760db4 ON "t" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server: null
