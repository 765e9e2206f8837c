shown: {}
folder:
  files:
    inbox/a.csv: |
      id,email,E-Mail
      1,ada@example.com,ada@example.com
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
      INSERT INTO "_openetl_state" VALUES('t','p','_openetl_mark_29e18ec8e7a3','{"version":1,"pipeline":"p","created":true,"shared":false,"mode":"append","soft_delete":false,"keys":[],"stamp":null,"read_at":"2027-01-01T11:11:47+00:00","window":null,"source_key":[],"load_id":"93abfc8654014db6ad12700441b3eee1","synced_at":"2027-01-01T11:11:47+00:00","progress":{"fingerprint":"31035f015887c3df40f7740f","watermark":null,"pending":null,"newest":null,"position":{"files":{"inbox/a.csv":"50:1767225600123456000"},"text":["E-Mail","email"]},"columns":null,"identity":["id","email","E-Mail","_openetl_file"]},"partition_column":null,"version_column":null,"multiplies":false,"steps":"aa0b7dd315a687d5fde6844b","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      CREATE TABLE "t" ("id" BIGINT, "email" TEXT, "E-Mail" TEXT, "_openetl_file" TEXT);
      INSERT INTO "t" VALUES(1,'e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f','ada@example.com','inbox/a.csv');
      CREATE INDEX _openetl_mark_29e18ec8e7a3 ON "t" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server: null
