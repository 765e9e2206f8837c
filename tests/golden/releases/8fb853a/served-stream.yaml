shown: {}
folder:
  files:
    catalog.json: '{"streams": [{"stream": {"name": "orders"}, "sync_mode": "incremental", "destination_sync_mode": "append", "cursor_field": ["updated_at"]}]}'
    config.json: '{"path": "source.db"}'
    state.json: '[{"type": "STREAM", "stream": {"stream_descriptor": {"name": "orders"}, "stream_state": {"cursor": "2026-01-05T11:00:00", "openetl": "{\"version\":1,\"progress\":{\"fingerprint\":\"12e7ffb6cbf23aaa87cf4259\",\"watermark\":\"2026-01-05T12:00:00\",\"pending\":null,\"newest\":\"2026-01-05T12:00:00+00:00\",\"position\":null,\"columns\":null,\"identity\":null},\"cursor\":\"2026-01-05T11:00:00\",\"sent\":\"6nYDWlFHClGydc0E\"}"}}, "sourceStats": {"recordCount": 5.0}}]'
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
  duckdb: {}
server: null
