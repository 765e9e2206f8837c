shown: {}
folder:
  files:
    openetl.yaml: |-
      {
       "pipelines": [
        {
         "id": "p",
         "source": {
          "adapter_id": "postgresql",
          "credential_id": "server",
          "config": {
           "tables": [
            "a",
            "b"
           ]
          },
          "validation": {
           "schema": {
            "amount": {
             "max": 99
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
    .openetl/store.db: |-
      PRAGMA journal_mode = wal;
      PRAGMA user_version = 1;
      BEGIN TRANSACTION;
      CREATE TABLE entries (space TEXT, key TEXT, value, PRIMARY KEY (space, key));
      INSERT INTO "entries" VALUES('slot 7725789467821639160/16479 openetl_p_6cbb8e8760b0','16491','40007856');
      INSERT INTO "entries" VALUES('slot 7725789467821639160/16479 openetl_p_6cbb8e8760b0','16492','40008992');
      COMMIT;
    warehouse.db: |-
      PRAGMA journal_mode = delete;
      PRAGMA user_version = 0;
      BEGIN TRANSACTION;
      CREATE TABLE "_openetl_state" (table_name TEXT, pipeline TEXT, incarnation TEXT NOT NULL, state TEXT NOT NULL, PRIMARY KEY (table_name, pipeline));
      INSERT INTO "_openetl_state" VALUES('a','p','_openetl_mark_eff563374738','{"version":1,"pipeline":"p","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["id"],"stamp":null,"read_at":"2027-01-01T10:49:59+00:00","window":null,"source_key":[],"load_id":"87478da4817745bcb12aee3e7c388d92","synced_at":"2027-01-01T10:49:59+00:00","progress":{"fingerprint":"fca1b7d7b33934480d137ca7","watermark":null,"pending":null,"newest":null,"position":{"version":1,"method":"log","time":"2027-01-01T10:49:59.536230Z","place":"0/26278B0","mark":{"server":"7725789467821639160/16479","slot":"openetl_p_6cbb8e8760b0","member":"16491","lsn":40007856,"witness":null,"taken":1798800599.5666,"columns":"17e89841a5925b61773ff2cf","storage":{"16480":"16480"},"irregular":[]}},"columns":"/////8AFAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAUAAACABAAAVAMAADwCAAA4AQAABAAAAKb7//8AAAEKFAAAABwBAAAIAAAAGAAAAAAAAAAKAAAAdXBkYXRlZF9hdAAAAQAAAAQAAACc+///3AAAAAQAAADMAAAAeyJkaWFsZWN0IjoicG9zdGdyZXNxbCIsInNxbCI6InRpbWVzdGFtcCB3aXRob3V0IHRpbWUgem9uZSIsInRleHQiOiJvdGhlciIsImxpbWl0IjpudWxsLCJkZXRhaWxzIjp7ImtpbmQiOiJidWlsdGluIiwibmFtZSI6InRpbWVzdGFtcCB3aXRob3V0IHRpbWUgem9uZSIsInNjaGVtYSI6IiIsImlubmVyIjpudWxsLCJsYWJlbHMiOltdLCJtZW1iZXJzIjpbXX19AAAAAAcAAABvcGVuZXRsAAAABgAIAAYABgAAAAAAAgDW/P//AAABAhQAAADoAAAACAAAABQAAAAAAAAABgAAAGFtb3VudAAAAQAAAAQAAADI/P//tAAAAAQAAACkAAAAeyJkaWFsZWN0IjoicG9zdGdyZXNxbCIsInNxbCI6ImludGVnZXIiLCJ0ZXh0Ijoib3RoZXIiLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6eyJraW5kIjoiYnVpbHRpbiIsIm5hbWUiOiJpbnRlZ2VyIiwic2NoZW1hIjoiIiwiaW5uZXIiOm51bGwsImxhYmVscyI6W10sIm1lbWJlcnMiOltdfX0AAAAABwAAAG9wZW5ldGwAwPz//wAAAAEgAAAA1v3//wAAAQUUAAAABAEAAAgAAAAUAAAAAAAAAAUAAABlbWFpbAAAAAEAAAAEAAAAyP3//8wAAAAEAAAAvgAAAHsiZGlhbGVjdCI6InBvc3RncmVzcWwiLCJzcWwiOiJjaGFyYWN0ZXIgdmFyeWluZyg0MCkiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6NDAsImRldGFpbHMiOnsia2luZCI6ImJ1aWx0aW4iLCJuYW1lIjoiY2hhcmFjdGVyIHZhcnlpbmcoNDApIiwic2NoZW1hIjoiIiwiaW5uZXIiOm51bGwsImxhYmVscyI6W10sIm1lbWJlcnMiOltdfX0AAAcAAABvcGVuZXRsAAQABAAEAAAA6v7//wAAAQUUAAAABAEAAAgAAAAUAAAAAAAAAAQAAABuYW1lAAAAAAEAAAAEAAAA3P7//8wAAAAEAAAAvgAAAHsiZGlhbGVjdCI6InBvc3RncmVzcWwiLCJzcWwiOiJjaGFyYWN0ZXIgdmFyeWluZygyMCkiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6MjAsImRldGFpbHMiOnsia2luZCI6ImJ1aWx0aW4iLCJuYW1lIjoiY2hhcmFjdGVyIHZhcnlpbmcoMjApIiwic2NoZW1hIjoiIiwiaW5uZXIiOm51bGwsImxhYmVscyI6W10sIm1lbWJlcnMiOltdfX0AAAcAAABvcGVuZXRsAAQABgAEAAAAAAASABgACAAGAAcADAAAABAAFAASAAAAAAABAhQAAAD0AAAACAAAABAAAAAAAAAAAgAAAGlkAAABAAAADAAAAAgADAAEAAgACAAAALQAAAAEAAAApAAAAHsiZGlhbGVjdCI6InBvc3RncmVzcWwiLCJzcWwiOiJpbnRlZ2VyIiwidGV4dCI6Im90aGVyIiwibGltaXQiOm51bGwsImRldGFpbHMiOnsia2luZCI6ImJ1aWx0aW4iLCJuYW1lIjoiaW50ZWdlciIsInNjaGVtYSI6IiIsImlubmVyIjpudWxsLCJsYWJlbHMiOltdLCJtZW1iZXJzIjpbXX19AAAAAAcAAABvcGVuZXRsAAgADAAIAAcACAAAAAAAAAEgAAAAAAAAAA==","identity":null},"partition_column":null,"version_column":null,"multiplies":false,"steps":"9d4e37810adf2bcfff478113","masks":{},"found_columns":{}}');
      INSERT INTO "_openetl_state" VALUES('b','p','_openetl_mark_7a8ea798e2d9','{"version":1,"pipeline":"p","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["id"],"stamp":null,"read_at":"2027-01-01T10:49:59+00:00","window":null,"source_key":[],"load_id":"a456f98be9b8421a99d3ba541e591c10","synced_at":"2027-01-01T10:49:59+00:00","progress":{"fingerprint":"43d0b8a2a69ee1d549f88bbd","watermark":null,"pending":null,"newest":null,"position":{"version":1,"method":"log","time":"2027-01-01T10:49:59.897415Z","place":"0/2627D20","mark":{"server":"7725789467821639160/16479","slot":"openetl_p_6cbb8e8760b0","member":"16492","lsn":40008992,"witness":null,"taken":1798800599.915702,"columns":"17e89841a5925b61773ff2cf","storage":{"16485":"16485"},"irregular":[]}},"columns":"/////8AFAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAUAAACABAAAVAMAADwCAAA4AQAABAAAAKb7//8AAAEKFAAAABwBAAAIAAAAGAAAAAAAAAAKAAAAdXBkYXRlZF9hdAAAAQAAAAQAAACc+///3AAAAAQAAADMAAAAeyJkaWFsZWN0IjoicG9zdGdyZXNxbCIsInNxbCI6InRpbWVzdGFtcCB3aXRob3V0IHRpbWUgem9uZSIsInRleHQiOiJvdGhlciIsImxpbWl0IjpudWxsLCJkZXRhaWxzIjp7ImtpbmQiOiJidWlsdGluIiwibmFtZSI6InRpbWVzdGFtcCB3aXRob3V0IHRpbWUgem9uZSIsInNjaGVtYSI6IiIsImlubmVyIjpudWxsLCJsYWJlbHMiOltdLCJtZW1iZXJzIjpbXX19AAAAAAcAAABvcGVuZXRsAAAABgAIAAYABgAAAAAAAgDW/P//AAABAhQAAADoAAAACAAAABQAAAAAAAAABgAAAGFtb3VudAAAAQAAAAQAAADI/P//tAAAAAQAAACkAAAAeyJkaWFsZWN0IjoicG9zdGdyZXNxbCIsInNxbCI6ImludGVnZXIiLCJ0ZXh0Ijoib3RoZXIiLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6eyJraW5kIjoiYnVpbHRpbiIsIm5hbWUiOiJpbnRlZ2VyIiwic2NoZW1hIjoiIiwiaW5uZXIiOm51bGwsImxhYmVscyI6W10sIm1lbWJlcnMiOltdfX0AAAAABwAAAG9wZW5ldGwAwPz//wAAAAEgAAAA1v3//wAAAQUUAAAABAEAAAgAAAAUAAAAAAAAAAUAAABlbWFpbAAAAAEAAAAEAAAAyP3//8wAAAAEAAAAvgAAAHsiZGlhbGVjdCI6InBvc3RncmVzcWwiLCJzcWwiOiJjaGFyYWN0ZXIgdmFyeWluZyg0MCkiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6NDAsImRldGFpbHMiOnsia2luZCI6ImJ1aWx0aW4iLCJuYW1lIjoiY2hhcmFjdGVyIHZhcnlpbmcoNDApIiwic2NoZW1hIjoiIiwiaW5uZXIiOm51bGwsImxhYmVscyI6W10sIm1lbWJlcnMiOltdfX0AAAcAAABvcGVuZXRsAAQABAAEAAAA6v7//wAAAQUUAAAABAEAAAgAAAAUAAAAAAAAAAQAAABuYW1lAAAAAAEAAAAEAAAA3P7//8wAAAAEAAAAvgAAAHsiZGlhbGVjdCI6InBvc3RncmVzcWwiLCJzcWwiOiJjaGFyYWN0ZXIgdmFyeWluZygyMCkiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6MjAsImRldGFpbHMiOnsia2luZCI6ImJ1aWx0aW4iLCJuYW1lIjoiY2hhcmFjdGVyIHZhcnlpbmcoMjApIiwic2NoZW1hIjoiIiwiaW5uZXIiOm51bGwsImxhYmVscyI6W10sIm1lbWJlcnMiOltdfX0AAAcAAABvcGVuZXRsAAQABgAEAAAAAAASABgACAAGAAcADAAAABAAFAASAAAAAAABAhQAAAD0AAAACAAAABAAAAAAAAAAAgAAAGlkAAABAAAADAAAAAgADAAEAAgACAAAALQAAAAEAAAApAAAAHsiZGlhbGVjdCI6InBvc3RncmVzcWwiLCJzcWwiOiJpbnRlZ2VyIiwidGV4dCI6Im90aGVyIiwibGltaXQiOm51bGwsImRldGFpbHMiOnsia2luZCI6ImJ1aWx0aW4iLCJuYW1lIjoiaW50ZWdlciIsInNjaGVtYSI6IiIsImlubmVyIjpudWxsLCJsYWJlbHMiOltdLCJtZW1iZXJzIjpbXX19AAAAAAcAAABvcGVuZXRsAAgADAAIAAcACAAAAAAAAAEgAAAAAAAAAA==","identity":null},"partition_column":null,"version_column":null,"multiplies":false,"steps":"9d4e37810adf2bcfff478113","masks":{},"found_columns":{}}');
      CREATE TABLE "a" ("id" BIGINT NOT NULL, "name" TEXT, "email" TEXT, "amount" BIGINT, "updated_at" TIMESTAMP, PRIMARY KEY ("id"));
      INSERT INTO "a" VALUES(1,'ada','ada@example.com',10,'2026-01-01 12:00:00');
      INSERT INTO "a" VALUES(2,'bo','bo@example.com',20,'2026-01-02 12:00:00');
      INSERT INTO "a" VALUES(3,'cy','cy@example.com',-30,'2026-01-03 12:00:00');
      INSERT INTO "a" VALUES(4,'di','di@example.com',40,'2026-01-04 12:00:00');
      INSERT INTO "a" VALUES(5,'ed','ed@example.com',-50,'2026-01-05 12:00:00');
      CREATE TABLE "b" ("id" BIGINT NOT NULL, "name" TEXT, "email" TEXT, "amount" BIGINT, "updated_at" TIMESTAMP, PRIMARY KEY ("id"));
      INSERT INTO "b" VALUES(1,'ada','ada@example.com',10,'2026-01-01 12:00:00');
      INSERT INTO "b" VALUES(2,'bo','bo@example.com',20,'2026-01-02 12:00:00');
      INSERT INTO "b" VALUES(3,'cy','cy@example.com',-30,'2026-01-03 12:00:00');
      INSERT INTO "b" VALUES(4,'di','di@example.com',40,'2026-01-04 12:00:00');
      INSERT INTO "b" VALUES(5,'ed','ed@example.com',-50,'2026-01-05 12:00:00');
      CREATE INDEX _openetl_mark_eff563374738 ON "a" (0 + 0) WHERE 0;
      CREATE INDEX _openetl_mark_7a8ea798e2d9 ON "b" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server: |
  SELECT pg_catalog.set_config('search_path', '', false);
  CREATE TABLE public.a (
      id integer NOT NULL,
      name character varying(20),
      email character varying(40),
      amount integer,
      updated_at timestamp without time zone
  );
  CREATE TABLE public.b (
      id integer NOT NULL,
      name character varying(20),
      email character varying(40),
      amount integer,
      updated_at timestamp without time zone
  );
  INSERT INTO public.a VALUES (1, 'ada', 'ada@example.com', 10, '2026-01-01 12:00:00');
  INSERT INTO public.a VALUES (2, 'bo', 'bo@example.com', 20, '2026-01-02 12:00:00');
  INSERT INTO public.a VALUES (3, 'cy', 'cy@example.com', -30, '2026-01-03 12:00:00');
  INSERT INTO public.a VALUES (4, 'di', 'di@example.com', 40, '2026-01-04 12:00:00');
  INSERT INTO public.a VALUES (5, 'ed', 'ed@example.com', -50, '2026-01-05 12:00:00');
  INSERT INTO public.b VALUES (1, 'ada', 'ada@example.com', 10, '2026-01-01 12:00:00');
  INSERT INTO public.b VALUES (2, 'bo', 'bo@example.com', 20, '2026-01-02 12:00:00');
  INSERT INTO public.b VALUES (3, 'cy', 'cy@example.com', -30, '2026-01-03 12:00:00');
  INSERT INTO public.b VALUES (4, 'di', 'di@example.com', 40, '2026-01-04 12:00:00');
  INSERT INTO public.b VALUES (5, 'ed', 'ed@example.com', -50, '2026-01-05 12:00:00');
  ALTER TABLE ONLY public.a
      ADD CONSTRAINT a_pkey PRIMARY KEY (id);
  ALTER TABLE ONLY public.b
      ADD CONSTRAINT b_pkey PRIMARY KEY (id);
  CREATE PUBLICATION openetl_p_6cbb8e8760b0 WITH (publish = 'insert, update, delete, truncate');
  ALTER PUBLICATION openetl_p_6cbb8e8760b0 ADD TABLE ONLY public.a;
  ALTER PUBLICATION openetl_p_6cbb8e8760b0 ADD TABLE ONLY public.b;
