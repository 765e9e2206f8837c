shown: {}
folder:
  files:
    openetl.yaml: |-
      {
       "pipelines": [
        {
         "id": "p",
         "source": {
          "adapter_id": "s3",
          "credential_id": "server",
          "config": {
           "bucket": "golden",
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
      INSERT INTO "_openetl_state" VALUES('t','p','_openetl_mark_f17929988004','{"version":1,"pipeline":"p","created":true,"shared":false,"mode":"append","soft_delete":false,"keys":[],"stamp":null,"read_at":"2027-01-01T10:50:04+00:00","window":null,"source_key":[],"load_id":"a90be3f541d040b48a51cc9a268a29f5","synced_at":"2027-01-01T10:50:04+00:00","progress":{"fingerprint":"71c6ba138980024040dbbbc1","watermark":null,"pending":null,"newest":null,"position":{"files":{"s3://golden/inbox/a.csv":"162eb6701c9bfe6934577d74d3242423"},"text":["code","email","name"]},"columns":null,"identity":["id","name","email","code","_openetl_file"]},"partition_column":null,"version_column":null,"multiplies":false,"steps":"b20292d585a6d2f2bede8a82","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      CREATE TABLE "t" ("id" BIGINT, "name" TEXT, "email" TEXT, "code" TEXT, "_openetl_file" TEXT);
      INSERT INTO "t" VALUES(1,'ADA','e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f','007','s3://golden/inbox/a.csv');
      CREATE INDEX _openetl_mark_f17929988004 ON "t" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server:
  inbox/a.csv:
    metadata: {}
    body: |
      id,name,email,code
      1,ada,ada@example.com,007
