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
          "adapter_id": "mongodb",
          "credential_id": "server",
          "config": {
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
        },
        {
         "id": "log",
         "source": {
          "adapter_id": "mongodb",
          "credential_id": "server",
          "config": {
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
           "table": "logged"
          }
         },
         "cdc": {
          "method": "log"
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
      INSERT INTO "_openetl_state" VALUES('t','watermark','_openetl_mark_87c21ea8af4b','{"version":1,"pipeline":"watermark","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["_id"],"stamp":null,"read_at":"2027-01-01T10:53:02+00:00","window":null,"source_key":[],"load_id":"9bc0e535131f4da6987be66762e65677","synced_at":"2027-01-01T10:53:02+00:00","progress":{"fingerprint":"e092e8e78a4ce4c9ec04553c","watermark":"2026-01-05T12:00:00+00:00","pending":null,"newest":"2026-01-05T12:00:00+00:00","position":[["_id",{"kinds":["int"],"whole":1,"scale":0,"gaps":false}],["id",{"kinds":["int"],"whole":1,"scale":0,"gaps":false}],["name",{"kinds":["string"],"whole":0,"scale":0,"gaps":false}],["email",{"kinds":["string"],"whole":0,"scale":0,"gaps":false}],["amount",{"kinds":["int"],"whole":2,"scale":0,"gaps":false}],["updated_at",{"kinds":["date"],"whole":0,"scale":0,"gaps":false}]],"columns":null,"identity":null},"partition_column":null,"version_column":"updated_at","multiplies":false,"steps":"b20292d585a6d2f2bede8a82","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      INSERT INTO "_openetl_state" VALUES('logged','log','_openetl_mark_07c7febc52e1','{"version":1,"pipeline":"log","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["_id"],"stamp":null,"read_at":"2027-01-01T10:53:03+00:00","window":null,"source_key":[],"load_id":"c2ffb33435174f739c1a1664fde62082","synced_at":"2027-01-01T10:53:03+00:00","progress":{"fingerprint":"a9d04f9a488fe030372fa3e0","watermark":null,"pending":null,"newest":null,"position":{"version":1,"method":"log","time":"2027-01-01T10:53:03.416648Z","place":"2027-01-01T10:52:57+00:00","mark":{"time":7725790509234388994,"witness":0,"process":"6b37851cb4fa7ccc2fc9bf5f","incarnation":"0489ae1a3af940be9711ade363f4c1cf","census":[["_id",{"kinds":["int"],"whole":1,"scale":0,"gaps":false}],["id",{"kinds":["int"],"whole":1,"scale":0,"gaps":false}],["name",{"kinds":["string"],"whole":0,"scale":0,"gaps":false}],["email",{"kinds":["string"],"whole":0,"scale":0,"gaps":false}],["amount",{"kinds":["int"],"whole":2,"scale":0,"gaps":false}],["updated_at",{"kinds":["date"],"whole":0,"scale":0,"gaps":false}]]}},"columns":"/////1gEAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAYAAAB4AwAAuAIAABACAABsAQAAxAAAAAQAAACy/P//AAABChQAAACcAAAACAAAABgAAAAAAAAACgAAAHVwZGF0ZWRfYXQAAAEAAAAEAAAAqPz//1wAAAAEAAAATwAAAHsiZGlhbGVjdCI6Im1vbmdvZGIiLCJzcWwiOiJkYXRlKG1zKSIsInRleHQiOiJwbGFpbiIsImxpbWl0IjpudWxsLCJkZXRhaWxzIjp7fX0ABwAAAG9wZW5ldGwACAAMAAYACAAIAAAAAAABAAQAAAADAAAAVVRDAG79//8AAAECFAAAAIwAAAAIAAAAFAAAAAAAAAAGAAAAYW1vdW50AAABAAAABAAAAGD9//9YAAAABAAAAEoAAAB7ImRpYWxlY3QiOiJtb25nb2RiIiwic3FsIjoiaW50IiwidGV4dCI6InBsYWluIiwibGltaXQiOm51bGwsImRldGFpbHMiOnt9fQAABwAAAG9wZW5ldGwAWP3//wAAAAFAAAAAEv7//wAAAQUUAAAAkAAAAAgAAAAUAAAAAAAAAAUAAABlbWFpbAAAAAEAAAAEAAAABP7//1wAAAAEAAAATQAAAHsiZGlhbGVjdCI6Im1vbmdvZGIiLCJzcWwiOiJzdHJpbmciLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6e319AAAABwAAAG9wZW5ldGwAYP///7L+//8AAAEFFAAAAJQAAAAIAAAAFAAAAAAAAAAEAAAAbmFtZQAAAAABAAAABAAAAKT+//9cAAAABAAAAE0AAAB7ImRpYWxlY3QiOiJtb25nb2RiIiwic3FsIjoic3RyaW5nIiwidGV4dCI6InBsYWluIiwibGltaXQiOm51bGwsImRldGFpbHMiOnt9fQAAAAcAAABvcGVuZXRsAAQABAAEAAAAVv///wAAAQIUAAAAkAAAAAgAAAAQAAAAAAAAAAIAAABpZAAAAQAAAAQAAABE////WAAAAAQAAABKAAAAeyJkaWFsZWN0IjoibW9uZ29kYiIsInNxbCI6ImludCIsInRleHQiOiJwbGFpbiIsImxpbWl0IjpudWxsLCJkZXRhaWxzIjp7fX0AAAcAAABvcGVuZXRsAAgADgAIAAcACAAAAAAAAAFAAAAAAAASABgACAAGAAcADAAAABAAFAASAAAAAAABAhQAAACYAAAACAAAABAAAAAAAAAAAwAAAF9pZAABAAAADAAAAAgADAAEAAgACAAAAFgAAAAEAAAASgAAAHsiZGlhbGVjdCI6Im1vbmdvZGIiLCJzcWwiOiJpbnQiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6e319AAAHAAAAb3BlbmV0bAAIAAwACAAHAAgAAAAAAAABQAAAAA==","identity":null},"partition_column":null,"version_column":null,"multiplies":false,"steps":"b20292d585a6d2f2bede8a82","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      CREATE TABLE "logged" ("_id" BIGINT NOT NULL, "id" BIGINT, "name" TEXT, "email" TEXT, "amount" BIGINT, "updated_at" TIMESTAMPTZ, PRIMARY KEY ("_id"));
      INSERT INTO "logged" VALUES(1,1,'ADA','e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f',10,'2026-01-01 12:00:00+00:00');
      INSERT INTO "logged" VALUES(2,2,'BO','48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972',20,'2026-01-02 12:00:00+00:00');
      INSERT INTO "logged" VALUES(3,3,'CY','d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e',-30,'2026-01-03 12:00:00+00:00');
      INSERT INTO "logged" VALUES(4,4,'DI','32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d',40,'2026-01-04 12:00:00+00:00');
      INSERT INTO "logged" VALUES(5,5,'ED','3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa',-50,'2026-01-05 12:00:00+00:00');
      CREATE TABLE "t" ("_id" BIGINT NOT NULL, "id" BIGINT, "name" TEXT, "email" TEXT, "amount" BIGINT, "updated_at" TIMESTAMPTZ, PRIMARY KEY ("_id"));
      INSERT INTO "t" VALUES(1,1,'ADA','e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f',10,'2026-01-01 12:00:00+00:00');
      INSERT INTO "t" VALUES(2,2,'BO','48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972',20,'2026-01-02 12:00:00+00:00');
      INSERT INTO "t" VALUES(3,3,'CY','d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e',-30,'2026-01-03 12:00:00+00:00');
      INSERT INTO "t" VALUES(4,4,'DI','32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d',40,'2026-01-04 12:00:00+00:00');
      INSERT INTO "t" VALUES(5,5,'ED','3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa',-50,'2026-01-05 12:00:00+00:00');
      CREATE INDEX _openetl_mark_87c21ea8af4b ON "t" (0 + 0) WHERE 0;
      CREATE INDEX _openetl_mark_07c7febc52e1 ON "logged" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server:
  orders:
    id: 0489ae1a3af940be9711ade363f4c1cf
    indexes: '{"v": {"$numberInt": "2"}, "key": {"_id": {"$numberInt": "1"}}, "name": "_id_"}'
    documents: |-
      {"_id": {"$numberInt": "1"}, "id": {"$numberInt": "1"}, "name": "ada", "email": "ada@example.com", "amount": {"$numberInt": "10"}, "updated_at": {"$date": {"$numberLong": "1767268800000"}}}
      {"_id": {"$numberInt": "2"}, "id": {"$numberInt": "2"}, "name": "bo", "email": "bo@example.com", "amount": {"$numberInt": "20"}, "updated_at": {"$date": {"$numberLong": "1767355200000"}}}
      {"_id": {"$numberInt": "3"}, "id": {"$numberInt": "3"}, "name": "cy", "email": "cy@example.com", "amount": {"$numberInt": "-30"}, "updated_at": {"$date": {"$numberLong": "1767441600000"}}}
      {"_id": {"$numberInt": "4"}, "id": {"$numberInt": "4"}, "name": "di", "email": "di@example.com", "amount": {"$numberInt": "40"}, "updated_at": {"$date": {"$numberLong": "1767528000000"}}}
      {"_id": {"$numberInt": "5"}, "id": {"$numberInt": "5"}, "name": "ed", "email": "ed@example.com", "amount": {"$numberInt": "-50"}, "updated_at": {"$date": {"$numberLong": "1767614400000"}}}
