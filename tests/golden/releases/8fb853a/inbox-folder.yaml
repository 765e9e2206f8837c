shown: {}
folder:
  files:
    inbox/a.csv: |
      id,name,email,code
      1,ada,ada@example.com,007
    openetl.yaml: |-
      {
       "pipelines": [
        {
         "id": "p",
         "source": {
          "adapter_id": "file",
          "config": {
           "path": "inbox/*.csv"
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
    warehouse.db: |-
      PRAGMA journal_mode = delete;
      PRAGMA user_version = 0;
      BEGIN TRANSACTION;
      CREATE TABLE "_openetl_state" (table_name TEXT, pipeline TEXT, incarnation TEXT NOT NULL, state TEXT NOT NULL, PRIMARY KEY (table_name, pipeline));
      INSERT INTO "_openetl_state" VALUES('t','p','_openetl_mark_1a8910486a0c','{"version":1,"pipeline":"p","created":true,"shared":false,"mode":"append","soft_delete":false,"keys":[],"stamp":null,"read_at":"2027-01-01T10:50:01+00:00","window":null,"source_key":[],"load_id":"5d6ca61812934d2fa38b626bd20a01f5","synced_at":"2027-01-01T10:50:01+00:00","progress":{"fingerprint":"90868c4e788f2e0d4785c2b2","watermark":null,"pending":null,"newest":null,"position":{"files":{"inbox/a.csv":"45:1767225600123456000"},"text":["code","email","name"]},"columns":null,"identity":["id","name","email","code","_openetl_file"]},"partition_column":null,"version_column":null,"multiplies":false,"steps":"b20292d585a6d2f2bede8a82","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      CREATE TABLE "t" ("id" BIGINT, "name" TEXT, "email" TEXT, "code" TEXT, "_openetl_file" TEXT);
      INSERT INTO "t" VALUES(1,'ADA','e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f','007','inbox/a.csv');
      CREATE INDEX _openetl_mark_1a8910486a0c ON "t" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server: null
