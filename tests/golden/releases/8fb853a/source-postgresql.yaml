shown:
  staged: 44
folder:
  files:
    openetl.yaml: |-
      {
       "pipelines": [
        {
         "id": "watermark",
         "source": {
          "adapter_id": "postgresql",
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
          "adapter_id": "postgresql",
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
        },
        {
         "id": "long",
         "source": {
          "adapter_id": "postgresql",
          "credential_id": "server",
          "config": {
           "table": "numbers"
          },
          "transform": [
           {
            "type": "uppercase",
            "options": {
             "field": "name"
            }
           }
          ],
          "filters": [
           {
            "field": "id",
            "operator": ">",
            "value": 0
           }
          ]
         },
         "target": {
          "adapter_id": "sqlite",
          "config": {
           "path": "warehouse.db",
           "table": "resumed"
          }
         },
         "checkpoint": {
          "every": 20
         },
         "streaming": {
          "chunk_size": 20,
          "on_chunk": "steps:interrupt"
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
      INSERT INTO "entries" VALUES('slot 7725789467821639160/16464 openetl_log_686332bb2857','16478','35585848');
      COMMIT;
    warehouse.db: |-
      PRAGMA journal_mode = delete;
      PRAGMA user_version = 0;
      BEGIN TRANSACTION;
      CREATE TABLE "_openetl_checkpoints" (table_name TEXT, pipeline TEXT, checkpoint TEXT NOT NULL, PRIMARY KEY (table_name, pipeline));
      INSERT INTO "_openetl_checkpoints" VALUES('resumed','long','{"version":1,"fingerprint":"a07553646bb3b24a2e707d59","parts":{"1921988158":{"id":"0-1","stamp":"754 f52e19aca66f15fbb6474e722bb678b5","extracted":22,"staged":22},"1462826446":{"id":"1-2","stamp":"754 f52e19aca66f15fbb6474e722bb678b5","extracted":22,"staged":22}}}');
      CREATE TABLE "_openetl_parts_4148a4fe9a96455b" ("id" BIGINT, "name" TEXT, _openetl_part integer);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(1,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(2,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(3,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(4,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(5,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(6,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(7,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(8,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(9,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(10,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(11,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(12,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(13,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(14,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(15,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(16,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(17,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(18,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(19,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(20,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(21,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(22,'NEW',1921988158);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(23,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(24,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(25,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(26,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(27,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(28,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(29,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(30,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(31,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(32,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(33,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(34,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(35,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(36,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(37,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(38,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(39,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(40,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(41,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(42,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(43,'NEW',1462826446);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(44,'NEW',1462826446);
      CREATE TABLE "_openetl_state" (table_name TEXT, pipeline TEXT, incarnation TEXT NOT NULL, state TEXT NOT NULL, PRIMARY KEY (table_name, pipeline));
      INSERT INTO "_openetl_state" VALUES('t','watermark','_openetl_mark_e6197b95d8c1','{"version":1,"pipeline":"watermark","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["id"],"stamp":null,"read_at":"2027-01-01T10:49:48+00:00","window":null,"source_key":[],"load_id":"07b80066beac4e10ac8a4c5f2b56c9a4","synced_at":"2027-01-01T10:49:48+00:00","progress":{"fingerprint":"a3fc2ca561b8d93f9f877684","watermark":"2026-01-05T12:00:00","pending":null,"newest":"2026-01-05T12:00:00+00:00","position":null,"columns":null,"identity":null},"partition_column":null,"version_column":"updated_at","multiplies":false,"steps":"b20292d585a6d2f2bede8a82","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      INSERT INTO "_openetl_state" VALUES('logged','log','_openetl_mark_7a43c723d332','{"version":1,"pipeline":"log","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["id"],"stamp":null,"read_at":"2027-01-01T10:49:48+00:00","window":null,"source_key":[],"load_id":"e6e6c82a4c854377853ec50cc4398f26","synced_at":"2027-01-01T10:49:48+00:00","progress":{"fingerprint":"74c9295d1d5626d3aa33ddee","watermark":null,"pending":null,"newest":null,"position":{"version":1,"method":"log","time":"2027-01-01T10:49:48.701905Z","place":"0/21EFF38","mark":{"server":"7725789467821639160/16464","slot":"openetl_log_686332bb2857","member":"16478","lsn":35585848,"witness":null,"taken":1798800588.729313,"columns":"17e89841a5925b61773ff2cf","storage":{"16465":"16465"},"irregular":[]}},"columns":"/////8AFAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAUAAACABAAAVAMAADwCAAA4AQAABAAAAKb7//8AAAEKFAAAABwBAAAIAAAAGAAAAAAAAAAKAAAAdXBkYXRlZF9hdAAAAQAAAAQAAACc+///3AAAAAQAAADMAAAAeyJkaWFsZWN0IjoicG9zdGdyZXNxbCIsInNxbCI6InRpbWVzdGFtcCB3aXRob3V0IHRpbWUgem9uZSIsInRleHQiOiJvdGhlciIsImxpbWl0IjpudWxsLCJkZXRhaWxzIjp7ImtpbmQiOiJidWlsdGluIiwibmFtZSI6InRpbWVzdGFtcCB3aXRob3V0IHRpbWUgem9uZSIsInNjaGVtYSI6IiIsImlubmVyIjpudWxsLCJsYWJlbHMiOltdLCJtZW1iZXJzIjpbXX19AAAAAAcAAABvcGVuZXRsAAAABgAIAAYABgAAAAAAAgDW/P//AAABAhQAAADoAAAACAAAABQAAAAAAAAABgAAAGFtb3VudAAAAQAAAAQAAADI/P//tAAAAAQAAACkAAAAeyJkaWFsZWN0IjoicG9zdGdyZXNxbCIsInNxbCI6ImludGVnZXIiLCJ0ZXh0Ijoib3RoZXIiLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6eyJraW5kIjoiYnVpbHRpbiIsIm5hbWUiOiJpbnRlZ2VyIiwic2NoZW1hIjoiIiwiaW5uZXIiOm51bGwsImxhYmVscyI6W10sIm1lbWJlcnMiOltdfX0AAAAABwAAAG9wZW5ldGwAwPz//wAAAAEgAAAA1v3//wAAAQUUAAAABAEAAAgAAAAUAAAAAAAAAAUAAABlbWFpbAAAAAEAAAAEAAAAyP3//8wAAAAEAAAAvgAAAHsiZGlhbGVjdCI6InBvc3RncmVzcWwiLCJzcWwiOiJjaGFyYWN0ZXIgdmFyeWluZyg0MCkiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6NDAsImRldGFpbHMiOnsia2luZCI6ImJ1aWx0aW4iLCJuYW1lIjoiY2hhcmFjdGVyIHZhcnlpbmcoNDApIiwic2NoZW1hIjoiIiwiaW5uZXIiOm51bGwsImxhYmVscyI6W10sIm1lbWJlcnMiOltdfX0AAAcAAABvcGVuZXRsAAQABAAEAAAA6v7//wAAAQUUAAAABAEAAAgAAAAUAAAAAAAAAAQAAABuYW1lAAAAAAEAAAAEAAAA3P7//8wAAAAEAAAAvgAAAHsiZGlhbGVjdCI6InBvc3RncmVzcWwiLCJzcWwiOiJjaGFyYWN0ZXIgdmFyeWluZygyMCkiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6MjAsImRldGFpbHMiOnsia2luZCI6ImJ1aWx0aW4iLCJuYW1lIjoiY2hhcmFjdGVyIHZhcnlpbmcoMjApIiwic2NoZW1hIjoiIiwiaW5uZXIiOm51bGwsImxhYmVscyI6W10sIm1lbWJlcnMiOltdfX0AAAcAAABvcGVuZXRsAAQABgAEAAAAAAASABgACAAGAAcADAAAABAAFAASAAAAAAABAhQAAAD0AAAACAAAABAAAAAAAAAAAgAAAGlkAAABAAAADAAAAAgADAAEAAgACAAAALQAAAAEAAAApAAAAHsiZGlhbGVjdCI6InBvc3RncmVzcWwiLCJzcWwiOiJpbnRlZ2VyIiwidGV4dCI6Im90aGVyIiwibGltaXQiOm51bGwsImRldGFpbHMiOnsia2luZCI6ImJ1aWx0aW4iLCJuYW1lIjoiaW50ZWdlciIsInNjaGVtYSI6IiIsImlubmVyIjpudWxsLCJsYWJlbHMiOltdLCJtZW1iZXJzIjpbXX19AAAAAAcAAABvcGVuZXRsAAgADAAIAAcACAAAAAAAAAEgAAAAAAAAAA==","identity":null},"partition_column":null,"version_column":null,"multiplies":false,"steps":"b20292d585a6d2f2bede8a82","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      CREATE TABLE "logged" ("id" BIGINT NOT NULL, "name" TEXT, "email" TEXT, "amount" BIGINT, "updated_at" TIMESTAMP, PRIMARY KEY ("id"));
      INSERT INTO "logged" VALUES(1,'ADA','e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f',10,'2026-01-01 12:00:00');
      INSERT INTO "logged" VALUES(2,'BO','48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972',20,'2026-01-02 12:00:00');
      INSERT INTO "logged" VALUES(3,'CY','d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e',-30,'2026-01-03 12:00:00');
      INSERT INTO "logged" VALUES(4,'DI','32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d',40,'2026-01-04 12:00:00');
      INSERT INTO "logged" VALUES(5,'ED','3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa',-50,'2026-01-05 12:00:00');
      CREATE TABLE "t" ("id" BIGINT NOT NULL, "name" TEXT, "email" TEXT, "amount" BIGINT, "updated_at" TIMESTAMP, PRIMARY KEY ("id"));
      INSERT INTO "t" VALUES(1,'ADA','e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f',10,'2026-01-01 12:00:00');
      INSERT INTO "t" VALUES(2,'BO','48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972',20,'2026-01-02 12:00:00');
      INSERT INTO "t" VALUES(3,'CY','d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e',-30,'2026-01-03 12:00:00');
      INSERT INTO "t" VALUES(4,'DI','32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d',40,'2026-01-04 12:00:00');
      INSERT INTO "t" VALUES(5,'ED','3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa',-50,'2026-01-05 12:00:00');
      CREATE INDEX _openetl_mark_e6197b95d8c1 ON "t" (0 + 0) WHERE 0;
      CREATE INDEX _openetl_mark_7a43c723d332 ON "logged" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server: |
  SELECT pg_catalog.set_config('search_path', '', false);
  CREATE TABLE public.numbers (
      id integer NOT NULL,
      name text
  )
  WITH (fillfactor='10');
  CREATE TABLE public.orders (
      id integer NOT NULL,
      name character varying(20),
      email character varying(40),
      amount integer,
      updated_at timestamp without time zone
  );
  INSERT INTO public.numbers VALUES (1, 'new');
  INSERT INTO public.numbers VALUES (2, 'new');
  INSERT INTO public.numbers VALUES (3, 'new');
  INSERT INTO public.numbers VALUES (4, 'new');
  INSERT INTO public.numbers VALUES (5, 'new');
  INSERT INTO public.numbers VALUES (6, 'new');
  INSERT INTO public.numbers VALUES (7, 'new');
  INSERT INTO public.numbers VALUES (8, 'new');
  INSERT INTO public.numbers VALUES (9, 'new');
  INSERT INTO public.numbers VALUES (10, 'new');
  INSERT INTO public.numbers VALUES (11, 'new');
  INSERT INTO public.numbers VALUES (12, 'new');
  INSERT INTO public.numbers VALUES (13, 'new');
  INSERT INTO public.numbers VALUES (14, 'new');
  INSERT INTO public.numbers VALUES (15, 'new');
  INSERT INTO public.numbers VALUES (16, 'new');
  INSERT INTO public.numbers VALUES (17, 'new');
  INSERT INTO public.numbers VALUES (18, 'new');
  INSERT INTO public.numbers VALUES (19, 'new');
  INSERT INTO public.numbers VALUES (20, 'new');
  INSERT INTO public.numbers VALUES (21, 'new');
  INSERT INTO public.numbers VALUES (22, 'new');
  INSERT INTO public.numbers VALUES (23, 'new');
  INSERT INTO public.numbers VALUES (24, 'new');
  INSERT INTO public.numbers VALUES (25, 'new');
  INSERT INTO public.numbers VALUES (26, 'new');
  INSERT INTO public.numbers VALUES (27, 'new');
  INSERT INTO public.numbers VALUES (28, 'new');
  INSERT INTO public.numbers VALUES (29, 'new');
  INSERT INTO public.numbers VALUES (30, 'new');
  INSERT INTO public.numbers VALUES (31, 'new');
  INSERT INTO public.numbers VALUES (32, 'new');
  INSERT INTO public.numbers VALUES (33, 'new');
  INSERT INTO public.numbers VALUES (34, 'new');
  INSERT INTO public.numbers VALUES (35, 'new');
  INSERT INTO public.numbers VALUES (36, 'new');
  INSERT INTO public.numbers VALUES (37, 'new');
  INSERT INTO public.numbers VALUES (38, 'new');
  INSERT INTO public.numbers VALUES (39, 'new');
  INSERT INTO public.numbers VALUES (40, 'new');
  INSERT INTO public.numbers VALUES (41, 'new');
  INSERT INTO public.numbers VALUES (42, 'new');
  INSERT INTO public.numbers VALUES (43, 'new');
  INSERT INTO public.numbers VALUES (44, 'new');
  INSERT INTO public.numbers VALUES (45, 'new');
  INSERT INTO public.numbers VALUES (46, 'new');
  INSERT INTO public.numbers VALUES (47, 'new');
  INSERT INTO public.numbers VALUES (48, 'new');
  INSERT INTO public.numbers VALUES (49, 'new');
  INSERT INTO public.numbers VALUES (50, 'new');
  INSERT INTO public.numbers VALUES (51, 'new');
  INSERT INTO public.numbers VALUES (52, 'new');
  INSERT INTO public.numbers VALUES (53, 'new');
  INSERT INTO public.numbers VALUES (54, 'new');
  INSERT INTO public.numbers VALUES (55, 'new');
  INSERT INTO public.numbers VALUES (56, 'new');
  INSERT INTO public.numbers VALUES (57, 'new');
  INSERT INTO public.numbers VALUES (58, 'new');
  INSERT INTO public.numbers VALUES (59, 'new');
  INSERT INTO public.numbers VALUES (60, 'new');
  INSERT INTO public.numbers VALUES (61, 'new');
  INSERT INTO public.numbers VALUES (62, 'new');
  INSERT INTO public.numbers VALUES (63, 'new');
  INSERT INTO public.numbers VALUES (64, 'new');
  INSERT INTO public.numbers VALUES (65, 'new');
  INSERT INTO public.numbers VALUES (66, 'new');
  INSERT INTO public.numbers VALUES (67, 'new');
  INSERT INTO public.numbers VALUES (68, 'new');
  INSERT INTO public.numbers VALUES (69, 'new');
  INSERT INTO public.numbers VALUES (70, 'new');
  INSERT INTO public.numbers VALUES (71, 'new');
  INSERT INTO public.numbers VALUES (72, 'new');
  INSERT INTO public.numbers VALUES (73, 'new');
  INSERT INTO public.numbers VALUES (74, 'new');
  INSERT INTO public.numbers VALUES (75, 'new');
  INSERT INTO public.numbers VALUES (76, 'new');
  INSERT INTO public.numbers VALUES (77, 'new');
  INSERT INTO public.numbers VALUES (78, 'new');
  INSERT INTO public.numbers VALUES (79, 'new');
  INSERT INTO public.numbers VALUES (80, 'new');
  INSERT INTO public.numbers VALUES (81, 'new');
  INSERT INTO public.numbers VALUES (82, 'new');
  INSERT INTO public.numbers VALUES (83, 'new');
  INSERT INTO public.numbers VALUES (84, 'new');
  INSERT INTO public.numbers VALUES (85, 'new');
  INSERT INTO public.numbers VALUES (86, 'new');
  INSERT INTO public.numbers VALUES (87, 'new');
  INSERT INTO public.numbers VALUES (88, 'new');
  INSERT INTO public.numbers VALUES (89, 'new');
  INSERT INTO public.numbers VALUES (90, 'new');
  INSERT INTO public.numbers VALUES (91, 'new');
  INSERT INTO public.numbers VALUES (92, 'new');
  INSERT INTO public.numbers VALUES (93, 'new');
  INSERT INTO public.numbers VALUES (94, 'new');
  INSERT INTO public.numbers VALUES (95, 'new');
  INSERT INTO public.numbers VALUES (96, 'new');
  INSERT INTO public.numbers VALUES (97, 'new');
  INSERT INTO public.numbers VALUES (98, 'new');
  INSERT INTO public.numbers VALUES (99, 'new');
  INSERT INTO public.numbers VALUES (100, 'new');
  INSERT INTO public.orders VALUES (1, 'ada', 'ada@example.com', 10, '2026-01-01 12:00:00');
  INSERT INTO public.orders VALUES (2, 'bo', 'bo@example.com', 20, '2026-01-02 12:00:00');
  INSERT INTO public.orders VALUES (3, 'cy', 'cy@example.com', -30, '2026-01-03 12:00:00');
  INSERT INTO public.orders VALUES (4, 'di', 'di@example.com', 40, '2026-01-04 12:00:00');
  INSERT INTO public.orders VALUES (5, 'ed', 'ed@example.com', -50, '2026-01-05 12:00:00');
  ALTER TABLE ONLY public.numbers
      ADD CONSTRAINT numbers_pkey PRIMARY KEY (id);
  ALTER TABLE ONLY public.orders
      ADD CONSTRAINT orders_pkey PRIMARY KEY (id);
  CREATE PUBLICATION openetl_log_686332bb2857 WITH (publish = 'insert, update, delete, truncate');
  ALTER PUBLICATION openetl_log_686332bb2857 ADD TABLE ONLY public.orders;
