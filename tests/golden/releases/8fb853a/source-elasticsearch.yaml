shown:
  staged: null
folder:
  files:
    openetl.yaml: |-
      {
       "pipelines": [
        {
         "id": "watermark",
         "source": {
          "adapter_id": "elasticsearch",
          "config": {
           "url": "http://127.0.0.1:24804",
           "index": "orders"
          },
          "transform": [
           {
            "type": "uppercase",
            "options": {
             "field": "name"
            }
           }
          ],
          "masking": [
           {
            "field": "email",
            "type": "hash",
            "options": {
             "key": "${MASK_KEY}"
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
         "cdc": {
          "tracking_column": "updated_at"
         }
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
    warehouse.db: |-
      PRAGMA journal_mode = delete;
      PRAGMA user_version = 0;
      BEGIN TRANSACTION;
      CREATE TABLE "_openetl_state" (table_name TEXT, pipeline TEXT, incarnation TEXT NOT NULL, state TEXT NOT NULL, PRIMARY KEY (table_name, pipeline));
      INSERT INTO "_openetl_state" VALUES('t','watermark','_openetl_mark_fd9259ec8522','{"version":1,"pipeline":"watermark","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["_id"],"stamp":null,"read_at":"2027-01-01T10:53:09+00:00","window":null,"source_key":[],"load_id":"60b48459dbdb4e928ddd6f2488e10f90","synced_at":"2027-01-01T10:53:09+00:00","progress":{"fingerprint":"e0f0687e0e18e193ccf56a2e","watermark":"2026-01-05T12:00:00+00:00","pending":null,"newest":"2026-01-05T12:00:00+00:00","position":[["_id",{"kinds":["string"],"whole":0,"scale":0,"gaps":false}],["id",{"kinds":["long"],"whole":1,"scale":0,"gaps":false}],["name",{"kinds":["string"],"whole":0,"scale":0,"gaps":false}],["email",{"kinds":["string"],"whole":0,"scale":0,"gaps":false}],["amount",{"kinds":["long"],"whole":2,"scale":0,"gaps":false}],["updated_at",{"kinds":["date"],"whole":0,"scale":0,"gaps":false}]],"columns":null,"identity":null},"partition_column":null,"version_column":"updated_at","multiplies":false,"steps":"b20292d585a6d2f2bede8a82","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      CREATE TABLE "t" ("_id" TEXT NOT NULL, "id" BIGINT, "name" TEXT, "email" TEXT, "amount" BIGINT, "updated_at" TIMESTAMPTZ, PRIMARY KEY ("_id"));
      INSERT INTO "t" VALUES('1',1,'ADA','e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f',10,'2026-01-01 12:00:00+00:00');
      INSERT INTO "t" VALUES('2',2,'BO','48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972',20,'2026-01-02 12:00:00+00:00');
      INSERT INTO "t" VALUES('3',3,'CY','d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e',-30,'2026-01-03 12:00:00+00:00');
      INSERT INTO "t" VALUES('4',4,'DI','32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d',40,'2026-01-04 12:00:00+00:00');
      INSERT INTO "t" VALUES('5',5,'ED','3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa',-50,'2026-01-05 12:00:00+00:00');
      CREATE INDEX _openetl_mark_fd9259ec8522 ON "t" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server:
  orders:
    definition: '{"aliases": {}, "mappings": {"properties": {"amount": {"type": "long"}, "email": {"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 256}}}, "id": {"type": "long"}, "name": {"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 256}}}, "updated_at": {"type": "date"}}}, "settings": {"index.creation_date": "1798800785004", "index.number_of_replicas": "1", "index.number_of_shards": "1", "index.provided_name": "orders", "index.replication.type": "DOCUMENT", "index.uuid": "RPSeNIxWQNecwTnamUXE4g", "index.version.created": "136407927"}}'
    documents: |-
      {
       "1": {
        "id": 1,
        "name": "ada",
        "email": "ada@example.com",
        "amount": 10,
        "updated_at": "2026-01-01T12:00:00"
       },
       "2": {
        "id": 2,
        "name": "bo",
        "email": "bo@example.com",
        "amount": 20,
        "updated_at": "2026-01-02T12:00:00"
       },
       "3": {
        "id": 3,
        "name": "cy",
        "email": "cy@example.com",
        "amount": -30,
        "updated_at": "2026-01-03T12:00:00"
       },
       "4": {
        "id": 4,
        "name": "di",
        "email": "di@example.com",
        "amount": 40,
        "updated_at": "2026-01-04T12:00:00"
       },
       "5": {
        "id": 5,
        "name": "ed",
        "email": "ed@example.com",
        "amount": -50,
        "updated_at": "2026-01-05T12:00:00"
       }
      }
