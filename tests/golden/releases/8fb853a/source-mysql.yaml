shown:
  staged: 47
folder:
  files:
    openetl.yaml: |-
      {
       "pipelines": [
        {
         "id": "watermark",
         "source": {
          "adapter_id": "mysql",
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
          "adapter_id": "mysql",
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
          "adapter_id": "mysql",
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
      INSERT INTO "entries" VALUES('binlog','another server','{"version":1,"reached":[1,4810,"binlog.000001"],"origin":"1@1798800820","latest":[[["golden","orders"],[1,4810,"binlog.000001"]]]}');
      COMMIT;
    warehouse.db: |-
      PRAGMA journal_mode = delete;
      PRAGMA user_version = 0;
      BEGIN TRANSACTION;
      CREATE TABLE "_openetl_checkpoints" (table_name TEXT, pipeline TEXT, checkpoint TEXT NOT NULL, PRIMARY KEY (table_name, pipeline));
      INSERT INTO "_openetl_checkpoints" VALUES('resumed','long','{"version":1,"fingerprint":"0539981c9b92fee85d05a8b0","parts":{"1323561278":{"id":"-15 15","stamp":"15 34083320060","extracted":15,"staged":15},"1297745490":{"id":"16 31","stamp":"16 32439789546","extracted":16,"staged":16},"2096211907":{"id":"32 47","stamp":"16 37244565574","extracted":16,"staged":16}}}');
      CREATE TABLE "_openetl_parts_4148a4fe9a96455b" ("id" BIGINT, "name" TEXT, _openetl_part integer);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(1,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(2,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(3,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(4,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(5,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(6,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(7,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(8,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(9,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(10,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(11,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(12,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(13,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(14,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(15,'NEW',1323561278);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(16,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(17,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(18,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(19,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(20,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(21,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(22,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(23,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(24,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(25,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(26,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(27,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(28,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(29,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(30,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(31,'NEW',1297745490);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(32,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(33,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(34,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(35,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(36,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(37,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(38,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(39,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(40,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(41,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(42,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(43,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(44,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(45,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(46,'NEW',2096211907);
      INSERT INTO "_openetl_parts_4148a4fe9a96455b" VALUES(47,'NEW',2096211907);
      CREATE TABLE "_openetl_state" (table_name TEXT, pipeline TEXT, incarnation TEXT NOT NULL, state TEXT NOT NULL, PRIMARY KEY (table_name, pipeline));
      INSERT INTO "_openetl_state" VALUES('t','watermark','_openetl_mark_64a82a97247f','{"version":1,"pipeline":"watermark","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["id"],"stamp":null,"read_at":"2027-01-01T10:53:45+00:00","window":null,"source_key":[],"load_id":"a3fc3df8e51849fbb7c1e6afa8bb2516","synced_at":"2027-01-01T10:53:46+00:00","progress":{"fingerprint":"6fa3bd649f1ff07f267fcf19","watermark":"2026-01-05T12:00:00","pending":null,"newest":"2026-01-05T12:00:00+00:00","position":null,"columns":null,"identity":null},"partition_column":null,"version_column":"updated_at","multiplies":false,"steps":"b20292d585a6d2f2bede8a82","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      INSERT INTO "_openetl_state" VALUES('logged','log','_openetl_mark_772ce424f0f0','{"version":1,"pipeline":"log","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["id"],"stamp":null,"read_at":"2027-01-01T10:53:46+00:00","window":null,"source_key":[],"load_id":"358ce706e91c416884e1c5d166c4457a","synced_at":"2027-01-01T10:53:47+00:00","progress":{"fingerprint":"e8448f3824d69b0c11d9e49b","watermark":null,"pending":null,"newest":null,"position":{"version":1,"method":"log","time":"2027-01-01T10:53:46.761241Z","place":"binlog.000001:4810","mark":{"file":"binlog.000001","offset":4810,"origin":"1@1798800820","columns":"6c57a047e14d071016f6d86d","intervals":[]}},"columns":"/////6gFAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAUAAABoBAAAOAMAABwCAAAYAQAABAAAAL77//8AAAEKFAAAAPwAAAAIAAAAGAAAAAAAAAAKAAAAdXBkYXRlZF9hdAAAAQAAAAQAAAC0+///vAAAAAQAAACsAAAAeyJkaWFsZWN0IjoibXlzcWwiLCJzcWwiOiJkYXRldGltZSIsInRleHQiOiJvdGhlciIsImxpbWl0IjowLCJkZXRhaWxzIjp7ImJhc2UiOiJkYXRldGltZSIsInNpemVzIjpbXSwidW5zaWduZWQiOmZhbHNlLCJtYXJrIjoiIiwiY29sbGF0aW9uIjoiIiwiaW5kZXhlZCI6ZmFsc2UsImxhYmVscyI6W119fQAAAAAHAAAAb3BlbmV0bAAAAAYACAAGAAYAAAAAAAIAzvz//wAAAQIUAAAA6AAAAAgAAAAUAAAAAAAAAAYAAABhbW91bnQAAAEAAAAEAAAAwPz//7QAAAAEAAAApQAAAHsiZGlhbGVjdCI6Im15c3FsIiwic3FsIjoiaW50IiwidGV4dCI6Im90aGVyIiwibGltaXQiOm51bGwsImRldGFpbHMiOnsiYmFzZSI6ImludCIsInNpemVzIjpbXSwidW5zaWduZWQiOmZhbHNlLCJtYXJrIjoiIiwiY29sbGF0aW9uIjoiIiwiaW5kZXhlZCI6ZmFsc2UsImxhYmVscyI6W119fQAAAAcAAABvcGVuZXRsALj8//8AAAABIAAAAM79//8AAAEFFAAAAAgBAAAIAAAAFAAAAAAAAAAFAAAAZW1haWwAAAABAAAABAAAAMD9///QAAAABAAAAMIAAAB7ImRpYWxlY3QiOiJteXNxbCIsInNxbCI6InZhcmNoYXIoNDApIiwidGV4dCI6InBsYWluIiwibGltaXQiOjQwLCJkZXRhaWxzIjp7ImJhc2UiOiJ2YXJjaGFyIiwic2l6ZXMiOls0MF0sInVuc2lnbmVkIjpmYWxzZSwibWFyayI6IiIsImNvbGxhdGlvbiI6ImxhdGluMV9zd2VkaXNoX2NpIiwiaW5kZXhlZCI6ZmFsc2UsImxhYmVscyI6W119fQAABwAAAG9wZW5ldGwABAAEAAQAAADm/v//AAABBRQAAAAIAQAACAAAABQAAAAAAAAABAAAAG5hbWUAAAAAAQAAAAQAAADY/v//0AAAAAQAAADCAAAAeyJkaWFsZWN0IjoibXlzcWwiLCJzcWwiOiJ2YXJjaGFyKDIwKSIsInRleHQiOiJwbGFpbiIsImxpbWl0IjoyMCwiZGV0YWlscyI6eyJiYXNlIjoidmFyY2hhciIsInNpemVzIjpbMjBdLCJ1bnNpZ25lZCI6ZmFsc2UsIm1hcmsiOiIiLCJjb2xsYXRpb24iOiJsYXRpbjFfc3dlZGlzaF9jaSIsImluZGV4ZWQiOmZhbHNlLCJsYWJlbHMiOltdfX0AAAcAAABvcGVuZXRsAAQABgAEAAAAAAASABgACAAGAAcADAAAABAAFAASAAAAAAABAhQAAAD0AAAACAAAABAAAAAAAAAAAgAAAGlkAAABAAAADAAAAAgADAAEAAgACAAAALQAAAAEAAAApAAAAHsiZGlhbGVjdCI6Im15c3FsIiwic3FsIjoiaW50IiwidGV4dCI6Im90aGVyIiwibGltaXQiOm51bGwsImRldGFpbHMiOnsiYmFzZSI6ImludCIsInNpemVzIjpbXSwidW5zaWduZWQiOmZhbHNlLCJtYXJrIjoiIiwiY29sbGF0aW9uIjoiIiwiaW5kZXhlZCI6dHJ1ZSwibGFiZWxzIjpbXX19AAAAAAcAAABvcGVuZXRsAAgADAAIAAcACAAAAAAAAAEgAAAAAAAAAA==","identity":null},"partition_column":null,"version_column":null,"multiplies":false,"steps":"b20292d585a6d2f2bede8a82","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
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
      CREATE INDEX _openetl_mark_64a82a97247f ON "t" (0 + 0) WHERE 0;
      CREATE INDEX _openetl_mark_772ce424f0f0 ON "logged" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server: |-
  CREATE TABLE `numbers` (
    `id` int(11) NOT NULL,
    `name` text DEFAULT NULL,
    PRIMARY KEY (`id`)
  ) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
  INSERT INTO `numbers` (`id`, `name`) VALUES (1,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (2,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (3,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (4,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (5,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (6,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (7,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (8,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (9,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (10,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (11,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (12,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (13,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (14,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (15,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (16,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (17,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (18,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (19,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (20,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (21,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (22,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (23,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (24,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (25,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (26,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (27,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (28,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (29,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (30,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (31,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (32,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (33,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (34,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (35,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (36,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (37,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (38,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (39,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (40,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (41,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (42,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (43,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (44,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (45,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (46,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (47,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (48,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (49,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (50,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (51,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (52,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (53,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (54,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (55,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (56,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (57,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (58,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (59,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (60,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (61,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (62,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (63,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (64,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (65,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (66,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (67,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (68,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (69,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (70,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (71,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (72,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (73,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (74,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (75,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (76,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (77,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (78,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (79,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (80,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (81,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (82,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (83,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (84,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (85,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (86,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (87,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (88,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (89,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (90,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (91,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (92,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (93,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (94,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (95,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (96,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (97,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (98,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (99,'new');
  INSERT INTO `numbers` (`id`, `name`) VALUES (100,'new');
  CREATE TABLE `orders` (
    `id` int(11) NOT NULL,
    `name` varchar(20) DEFAULT NULL,
    `email` varchar(40) DEFAULT NULL,
    `amount` int(11) DEFAULT NULL,
    `updated_at` datetime DEFAULT NULL,
    PRIMARY KEY (`id`)
  ) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
  INSERT INTO `orders` (`id`, `name`, `email`, `amount`, `updated_at`) VALUES (1,'ada','ada@example.com',10,'2026-01-01 12:00:00');
  INSERT INTO `orders` (`id`, `name`, `email`, `amount`, `updated_at`) VALUES (2,'bo','bo@example.com',20,'2026-01-02 12:00:00');
  INSERT INTO `orders` (`id`, `name`, `email`, `amount`, `updated_at`) VALUES (3,'cy','cy@example.com',-30,'2026-01-03 12:00:00');
  INSERT INTO `orders` (`id`, `name`, `email`, `amount`, `updated_at`) VALUES (4,'di','di@example.com',40,'2026-01-04 12:00:00');
  INSERT INTO `orders` (`id`, `name`, `email`, `amount`, `updated_at`) VALUES (5,'ed','ed@example.com',-50,'2026-01-05 12:00:00')
