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
          "adapter_id": "duckdb",
          "config": {
           "path": "source.duckdb",
           "table": "orders"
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
      INSERT INTO "_openetl_state" VALUES('t','watermark','_openetl_mark_2c95ad816d5e','{"version":1,"pipeline":"watermark","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["id"],"stamp":null,"read_at":"2027-01-01T10:49:57+00:00","window":null,"source_key":[],"load_id":"384fd0f06b104deaa6ed5c56fca0d590","synced_at":"2027-01-01T10:49:57+00:00","progress":{"fingerprint":"3c91c6cdcf4ba7b7c2b0792f","watermark":"2026-01-05T12:00:00","pending":null,"newest":"2026-01-05T12:00:00+00:00","position":null,"columns":null,"identity":null},"partition_column":null,"version_column":"updated_at","multiplies":false,"steps":"b20292d585a6d2f2bede8a82","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      CREATE TABLE "t" ("id" BIGINT NOT NULL, "name" TEXT, "email" TEXT, "amount" BIGINT, "updated_at" TIMESTAMP, PRIMARY KEY ("id"));
      INSERT INTO "t" VALUES(1,'ADA','e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f',10,'2026-01-01 12:00:00');
      INSERT INTO "t" VALUES(2,'BO','48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972',20,'2026-01-02 12:00:00');
      INSERT INTO "t" VALUES(3,'CY','d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e',-30,'2026-01-03 12:00:00');
      INSERT INTO "t" VALUES(4,'DI','32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d',40,'2026-01-04 12:00:00');
      INSERT INTO "t" VALUES(5,'ED','3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa',-50,'2026-01-05 12:00:00');
      CREATE INDEX _openetl_mark_2c95ad816d5e ON "t" (0 + 0) WHERE 0;
      COMMIT;
  duckdb:
    source.duckdb: |-
      CREATE TABLE orders(id INTEGER PRIMARY KEY, "name" VARCHAR, email VARCHAR, amount INTEGER, updated_at TIMESTAMP);
      INSERT INTO "orders" VALUES ('1', 'ada', 'ada@example.com', '10', '2026-01-01 12:00:00');
      INSERT INTO "orders" VALUES ('2', 'bo', 'bo@example.com', '20', '2026-01-02 12:00:00');
      INSERT INTO "orders" VALUES ('3', 'cy', 'cy@example.com', '-30', '2026-01-03 12:00:00');
      INSERT INTO "orders" VALUES ('4', 'di', 'di@example.com', '40', '2026-01-04 12:00:00');
      INSERT INTO "orders" VALUES ('5', 'ed', 'ed@example.com', '-50', '2026-01-05 12:00:00')
server: null
