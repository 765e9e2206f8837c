shown:
  cursor: '{"version":1,"synced":{"inbox":"882a7335e398163e1f2622bc"},"asked":{},"run_key":"","asked_at":1798800623.266942,"failures":0}'
  tags:
    openetl/sync: 'true'
    dagster/sensor_name: inbox_sensor
  assets:
  - all/orders
  - all/source/orders
  - inbox/inbox
  - inbox/source/inbox
  checks:
  - all/orders:freshness
  - all/orders:unique_key
  - all/orders:validation
  - inbox/inbox:unique_key
  jobs:
  - __ASSET_JOB
  - all_sync
  - inbox_sync
  schedules:
  - all_schedule
  sensors:
  - all_freshness
  - inbox_sensor
folder:
  files:
    inbox/a.csv: |
      id
      1
    openetl.catalog.json: |
      {
        "version": 1,
        "pipelines": {
          "inbox": {
            "fingerprint": "95db5c30a4404e3e",
            "tables": {
              "inbox": {
                "columns": {
                  "id": "int64"
                },
                "primary_key": [],
                "cursors": []
              }
            }
          },
          "all": {
            "fingerprint": "3a662fbe695a1e3e",
            "tables": {
              "orders": {
                "columns": {
                  "id": "INTEGER",
                  "name": "varchar(20)",
                  "email": "varchar(40)",
                  "amount": "INTEGER",
                  "updated_at": "timestamp"
                },
                "primary_key": [
                  "id"
                ],
                "cursors": [
                  "updated_at",
                  "id"
                ]
              }
            }
          }
        }
      }
    openetl.yaml: |-
      {
       "pipelines": [
        {
         "id": "inbox",
         "source": {
          "adapter_id": "file",
          "config": {
           "path": "inbox/*.csv"
          }
         },
         "target": {
          "adapter_id": "sqlite",
          "config": {
           "path": "warehouse.db",
           "table": "t"
          }
         },
         "cdc": {},
         "sensor": {}
        },
        {
         "id": "all",
         "source": {
          "adapter_id": "sqlite",
          "config": {
           "path": "source.db",
           "tables": [
            "*"
           ]
          },
          "validation": {
           "schema": {
            "amount": {
             "min": 0
            }
           }
          }
         },
         "target": {
          "adapter_id": "sqlite",
          "config": {
           "path": "warehouse.db"
          }
         },
         "schedule": {
          "frequency": "daily"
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
    source.db: |-
      PRAGMA journal_mode = delete;
      PRAGMA user_version = 0;
      BEGIN TRANSACTION;
      CREATE TABLE orders (id integer PRIMARY KEY, name varchar(20), email varchar(40), amount integer, updated_at timestamp);
      INSERT INTO "orders" VALUES(1,'ada','ada@example.com',10,'2026-01-01 12:00:00');
      INSERT INTO "orders" VALUES(2,'bo','bo@example.com',20,'2026-01-02 12:00:00');
      INSERT INTO "orders" VALUES(3,'cy','cy@example.com',-30,'2026-01-03 12:00:00');
      INSERT INTO "orders" VALUES(4,'di','di@example.com',40,'2026-01-04 12:00:00');
      INSERT INTO "orders" VALUES(5,'ed','ed@example.com',-50,'2026-01-05 12:00:00');
      COMMIT;
    warehouse.db: |-
      PRAGMA journal_mode = delete;
      PRAGMA user_version = 0;
      BEGIN TRANSACTION;
      CREATE TABLE "_openetl_state" (table_name TEXT, pipeline TEXT, incarnation TEXT NOT NULL, state TEXT NOT NULL, PRIMARY KEY (table_name, pipeline));
      INSERT INTO "_openetl_state" VALUES('t','inbox','_openetl_mark_6bdf4e21df50','{"version":1,"pipeline":"inbox","created":true,"shared":false,"mode":"append","soft_delete":false,"keys":[],"stamp":null,"read_at":"2027-01-01T10:50:23+00:00","window":null,"source_key":[],"load_id":"65e83a257a024a3b85bbae95ae053d27","synced_at":"2027-01-01T10:50:23+00:00","progress":{"fingerprint":"a22b0871686079e7ceab6002","watermark":null,"pending":null,"newest":null,"position":{"files":{"inbox/a.csv":"5:1767225600123456000"},"text":[]},"columns":null,"identity":["id","_openetl_file"]},"partition_column":null,"version_column":null,"multiplies":false,"steps":"","masks":{},"found_columns":{}}');
      CREATE TABLE "t" ("id" BIGINT, "_openetl_file" TEXT);
      INSERT INTO "t" VALUES(1,'inbox/a.csv');
      CREATE INDEX _openetl_mark_6bdf4e21df50 ON "t" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server: null
