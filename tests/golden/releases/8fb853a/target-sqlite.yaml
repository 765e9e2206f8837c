shown:
  staged: 60
  ok: true
  rejects:
  - key: upserted/orders
    id: 3618a685c44a4e3f
    step: validation
    reason: column "amount" is not at least 0.
    rejected_at: '2027-01-01T10:49:15+00:00'
    row:
      id: '3'
      name: CY
      email: d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e
      amount: '-30'
      updated_at: '2026-01-03 12:00:00.000000'
  - key: upserted/orders
    id: ff4a21d297026947
    step: validation
    reason: column "amount" is not at least 0.
    rejected_at: '2027-01-01T10:49:15+00:00'
    row:
      id: '5'
      name: ED
      email: 3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa
      amount: '-50'
      updated_at: '2026-01-05 12:00:00.000000'
folder:
  files:
    numbers.csv: |
      id,name
      1,new
      2,new
      3,new
      4,new
      5,new
      6,new
      7,new
      8,new
      9,new
      10,new
      11,new
      12,new
      13,new
      14,new
      15,new
      16,new
      17,new
      18,new
      19,new
      20,new
      21,new
      22,new
      23,new
      24,new
      25,new
      26,new
      27,new
      28,new
      29,new
      30,new
      31,new
      32,new
      33,new
      34,new
      35,new
      36,new
      37,new
      38,new
      39,new
      40,new
      41,new
      42,new
      43,new
      44,new
      45,new
      46,new
      47,new
      48,new
      49,new
      50,new
      51,new
      52,new
      53,new
      54,new
      55,new
      56,new
      57,new
      58,new
      59,new
      60,new
      61,new
      62,new
      63,new
      64,new
      65,new
      66,new
      67,new
      68,new
      69,new
      70,new
      71,new
      72,new
      73,new
      74,new
      75,new
      76,new
      77,new
      78,new
      79,new
      80,new
      81,new
      82,new
      83,new
      84,new
      85,new
      86,new
      87,new
      88,new
      89,new
      90,new
      91,new
      92,new
      93,new
      94,new
      95,new
      96,new
      97,new
      98,new
      99,new
      100,new
    openetl.yaml: |-
      {
       "pipelines": [
        {
         "id": "upserted",
         "source": {
          "adapter_id": "sqlite",
          "config": {
           "path": "source.db",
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
          ],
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
           "path": "warehouse.db",
           "table": "upserted"
          }
         },
         "cdc": {
          "tracking_column": "updated_at"
         },
         "error_handling": {
          "on_error": "quarantine"
         }
        },
        {
         "id": "appended",
         "source": {
          "adapter_id": "sqlite",
          "config": {
           "path": "source.db",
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
           "table": "appended"
          },
          "mode": "append"
         },
         "cdc": {
          "tracking_column": "updated_at"
         }
        },
        {
         "id": "versioned",
         "source": {
          "adapter_id": "sqlite",
          "config": {
           "path": "source.db",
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
           "table": "versioned"
          },
          "mode": "history"
         },
         "cdc": {
          "tracking_column": "updated_at"
         }
        },
        {
         "id": "replaced",
         "source": {
          "adapter_id": "file",
          "config": {
           "path": "numbers.csv"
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
           "table": "replaced"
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
      CREATE TABLE "_openetl_checkpoints" (table_name TEXT, pipeline TEXT, checkpoint TEXT NOT NULL, PRIMARY KEY (table_name, pipeline));
      INSERT INTO "_openetl_checkpoints" VALUES('replaced','replaced','{"version":1,"fingerprint":"87d58f64955a68b4d861561d","parts":{"185127880":{"id":"0","stamp":"f118f78ae9e6633d3c77d881c61b5488f1122702f4a4e3130cd81e4b46427129","extracted":20,"staged":20},"765514840":{"id":"1","stamp":"f118f78ae9e6633d3c77d881c61b5488f1122702f4a4e3130cd81e4b46427129","extracted":20,"staged":20},"1625334068":{"id":"2","stamp":"f118f78ae9e6633d3c77d881c61b5488f1122702f4a4e3130cd81e4b46427129","extracted":20,"staged":20}}}');
      CREATE TABLE "_openetl_parts_e7393b0cb683e6e1" ("id" BIGINT, "name" TEXT, _openetl_part integer);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(1,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(2,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(3,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(4,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(5,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(6,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(7,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(8,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(9,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(10,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(11,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(12,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(13,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(14,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(15,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(16,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(17,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(18,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(19,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(20,'NEW',185127880);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(21,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(22,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(23,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(24,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(25,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(26,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(27,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(28,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(29,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(30,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(31,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(32,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(33,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(34,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(35,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(36,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(37,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(38,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(39,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(40,'NEW',765514840);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(41,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(42,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(43,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(44,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(45,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(46,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(47,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(48,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(49,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(50,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(51,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(52,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(53,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(54,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(55,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(56,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(57,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(58,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(59,'NEW',1625334068);
      INSERT INTO "_openetl_parts_e7393b0cb683e6e1" VALUES(60,'NEW',1625334068);
      CREATE TABLE "_openetl_rejects" (table_name TEXT, pipeline TEXT, id TEXT, reject TEXT NOT NULL, PRIMARY KEY (table_name, pipeline, id));
      INSERT INTO "_openetl_rejects" VALUES('upserted','upserted','3618a685c44a4e3f','{"version":1,"step":"validation","reason":"column \"amount\" is not at least 0.","rejected_at":"2027-01-01T10:49:15+00:00","row":{"id":"3","name":"CY","email":"d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e","amount":"-30","updated_at":"2026-01-03 12:00:00.000000"},"key":"\"3\"","data":"eJy9U71qG0EQ/k46/SCuEEEEY1yIq2xw4SKVK4EjHBexE+MmYIgX34IX7s5naRVCjN/BZYpUeYKUwqVrkydwlfew1rN7cz75sARJke+4nZ+dmf12d9YYY97VgS4sOgjQRANt0gieTzbIatPo8wiaB6Ia0Kc/8oAp+28fjKGkTo/0Hy4PWAG4MjDJIqFl9FloiuKcKeUcs35A/2UYKRHLUx1uh+OLWGkZblqFTK0SOdYiycij5VcbkcVCpWTGKlFkp5M43gwjqYWKx+H25dUVWlTzPJOp1DFpTeLUpM+ihtHM8a1ZvtfMt8d8bYxIzifpHNdoVnJ9v5zr3v7RcHd4+DdM8YzrseMGb0DDqnE8G5bb9wpPexcyoSooeQYUf8L6x+U8v4jR6ZkYrb/Z2vh3rr77bA/13Pm2XNd0uae8hpVrzAcsU5HIXG+y/xX1ynx2jzwuvzbfT12uQa0HFeV7zns0cB1qY/7XHdk12+Rp55TcXdHRmzOvvJ8Ar/lFBY4n6r57Ex9QoEN2zt2+kXveo4cSARajW5FVP3N7eofFHfRZFuusV+K3KvUW2cU6g8r8oDJv0cDzfWGJXZWL4utztQvY3tj5NHyLF/DH5PjNEr9urr/t0mvP1N1Pks5HeARMf8hc","stage":1,"passed":"0a2e5c82695577b1cbe2c278","withheld":["email"],"sealed":"eJx1T8EKwyAMfVLbldJDD2XssI+o3Wz1tuMO+wmLCoMN9jn7WxfFsVLYwyTmJb7EEEJ4AegQ0aBFhRI13QiMUw7KavI8e6LJ+vSmJ67CLnV1WYOVMR5zb0RJ5p7m/kgcTzyNDe+sE9Finye3SQ0Fx4HCFV80lLdpi7jbLe/M8EOB/6g38bKqsY0OVj1WTZMdjFdCCTnTWQZllfOjX6ZBSyWMNka4s7aLlF6MWo/eSudOdhbCaxf/GbU+DxEj1w==","judged_by":null}');
      INSERT INTO "_openetl_rejects" VALUES('upserted','upserted','ff4a21d297026947','{"version":1,"step":"validation","reason":"column \"amount\" is not at least 0.","rejected_at":"2027-01-01T10:49:15+00:00","row":{"id":"5","name":"ED","email":"3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa","amount":"-50","updated_at":"2026-01-05 12:00:00.000000"},"key":"\"5\"","data":"eJy9kzFP4zAUx/9pmxBVGSpUIYRuqDL1JIYODKgTAxXccKA7MSJxVmMJS0kaWhchIb4DIwPTfQpm5hOfgK8CvvccVw3RtdLdcM+K/d7ze87P9rMxxhw3gQ5Y2ogQwEdIGonXIhtkhdS3XA+aB5IG0KMv8YAn539+M4aS2l3SH20esA24lYF5kQgtkwuhKcrlPFHOudNP6buNEyVSOdbxMJ5dpUrLeJcVMrXK5EyLrCCPljccUaRC5WSmKlNk5/M03Y0TqYVKZ/Hw9u4OG7TmpJC51ClpATEF1FgamL5b3gbz3jveruPlGJFN5nmFNXlfsn5dz/rl5Gx0NPr+N6T4wHpu2eAdULdjLKfPbA81Tr4LmdEqWHJGFP/D6d/Wc16L6fhSTPt7g8//ztqyjWuoa893w1ZNx9WU5/P4yfHAjbnIZKkHzr9JtVLN7pLH5jeq9dRxa1DpQSXlnssajWyFcsz/uiP+Z0iesESyd0VHby695f1E2HIvKrKcaLbsm9jHQtpkl+z8Rl7dHj0sJcJqCWvjKn/13FgW73Lxn14tvl9bb5W9iB/U5ge1eRYfH/eFNXZ9XBXvV3Te2+gQf5QXUwoK9evnUWDvif2/AZ0UvI8=","stage":1,"passed":"0a2e5c82695577b1cbe2c278","withheld":["email"],"sealed":"eJx1T8sKwyAQHMmjIeSQQyg99CM0URNvPfbQnzAvKLTQz+nf2lUsDYEO7I47rrOrc869ANTwKFEhR4aCTgSWUg2qCsppzCRTNOFNQ1qOQ+iqowfLPJ9jr0dGsTzt/RG0NOg01r2jj0eFY5xcBTckKU5EV3xRUl2FLfxut7gzww8J/qPY8WVzx3Y+2PR0dp6H3qrRcDn3qxaTVCQpNQuxKiG51mYaRMtNqzpu+bi0Zln0ZMwgO22t/6f3+gAPIiNa","judged_by":null}');
      CREATE TABLE "_openetl_state" (table_name TEXT, pipeline TEXT, incarnation TEXT NOT NULL, state TEXT NOT NULL, PRIMARY KEY (table_name, pipeline));
      INSERT INTO "_openetl_state" VALUES('upserted','upserted','_openetl_mark_13a0bc6b6e69','{"version":1,"pipeline":"upserted","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["id"],"stamp":null,"read_at":"2027-01-01T10:49:15+00:00","window":null,"source_key":[],"load_id":"86ee07b565d04b72971dd5219ef01f64","synced_at":"2027-01-01T10:49:15+00:00","progress":{"fingerprint":"def52332204d16f2ed3c8437","watermark":"2026-01-05T12:00:00","pending":null,"newest":"2026-01-05T12:00:00+00:00","position":null,"columns":null,"identity":null},"partition_column":null,"version_column":"updated_at","multiplies":false,"steps":"eb58858682afcea9d2ffb948","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      INSERT INTO "_openetl_state" VALUES('appended','appended','_openetl_mark_394293ed6eb1','{"version":1,"pipeline":"appended","created":true,"shared":false,"mode":"append","soft_delete":false,"keys":[],"stamp":null,"read_at":"2027-01-01T10:49:15+00:00","window":null,"source_key":["id"],"load_id":"88b8a5d22b644dff8acc90ec148ca94e","synced_at":"2027-01-01T10:49:15+00:00","progress":{"fingerprint":"3e5f656872aa045e3f08db7c","watermark":"2026-01-05T12:00:00","pending":null,"newest":"2026-01-05T12:00:00+00:00","position":null,"columns":null,"identity":["id","name","email","amount","updated_at"]},"partition_column":null,"version_column":"updated_at","multiplies":false,"steps":"b20292d585a6d2f2bede8a82","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      INSERT INTO "_openetl_state" VALUES('versioned','versioned','_openetl_mark_34fe49375808','{"version":1,"pipeline":"versioned","created":true,"shared":false,"mode":"history","soft_delete":false,"keys":["id","_openetl_valid_from"],"stamp":"2027-01-01T10:49:15.561000+00:00","read_at":"2027-01-01T10:49:15+00:00","window":null,"source_key":[],"load_id":"85b9097e062e45f685bb647c2b374b71","synced_at":"2027-01-01T10:49:15+00:00","progress":{"fingerprint":"3e5f656872aa045e3f08db7c","watermark":"2026-01-05T12:00:00","pending":null,"newest":"2026-01-05T12:00:00+00:00","position":null,"columns":null,"identity":null},"partition_column":null,"version_column":"updated_at","multiplies":false,"steps":"b20292d585a6d2f2bede8a82","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      INSERT INTO "_openetl_state" VALUES('replaced','replaced','_openetl_mark_72e7dd11d864','{"version":1,"pipeline":"replaced","created":true,"shared":false,"mode":"replace","soft_delete":false,"keys":[],"stamp":null,"read_at":"2027-01-01T10:49:15+00:00","window":null,"source_key":[],"load_id":"e15ed7ba31dc445ca4dce8a7c7d29438","synced_at":"2027-01-01T10:49:15+00:00","progress":null,"partition_column":null,"version_column":null,"multiplies":false,"steps":"0a2e5c82695577b1cbe2c278","masks":{},"found_columns":{}}');
      CREATE TABLE "appended" ("id" BIGINT, "name" TEXT, "email" TEXT, "amount" BIGINT, "updated_at" TIMESTAMP);
      INSERT INTO "appended" VALUES(1,'ADA','e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f',10,'2026-01-01 12:00:00');
      INSERT INTO "appended" VALUES(2,'BO','48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972',20,'2026-01-02 12:00:00');
      INSERT INTO "appended" VALUES(3,'CY','d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e',-30,'2026-01-03 12:00:00');
      INSERT INTO "appended" VALUES(4,'DI','32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d',40,'2026-01-04 12:00:00');
      INSERT INTO "appended" VALUES(5,'ED','3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa',-50,'2026-01-05 12:00:00');
      CREATE TABLE "replaced" ("id" BIGINT, "name" TEXT);
      INSERT INTO "replaced" VALUES(101,'OLD');
      CREATE TABLE "upserted" ("id" BIGINT NOT NULL, "name" TEXT, "email" TEXT, "amount" BIGINT, "updated_at" TIMESTAMP, PRIMARY KEY ("id"));
      INSERT INTO "upserted" VALUES(1,'ADA','e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f',10,'2026-01-01 12:00:00');
      INSERT INTO "upserted" VALUES(2,'BO','48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972',20,'2026-01-02 12:00:00');
      INSERT INTO "upserted" VALUES(4,'DI','32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d',40,'2026-01-04 12:00:00');
      CREATE TABLE "versioned" ("id" BIGINT NOT NULL, "name" TEXT, "email" TEXT, "amount" BIGINT, "updated_at" TIMESTAMP, "_openetl_valid_from" TIMESTAMPTZ NOT NULL, "_openetl_valid_to" TIMESTAMPTZ, PRIMARY KEY ("id", "_openetl_valid_from"));
      INSERT INTO "versioned" VALUES(1,'ADA','e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f',10,'2026-01-01 12:00:00','2027-01-01 10:49:15.561000+00:00',NULL);
      INSERT INTO "versioned" VALUES(2,'BO','48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972',20,'2026-01-02 12:00:00','2027-01-01 10:49:15.561000+00:00',NULL);
      INSERT INTO "versioned" VALUES(3,'CY','d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e',-30,'2026-01-03 12:00:00','2027-01-01 10:49:15.561000+00:00',NULL);
      INSERT INTO "versioned" VALUES(4,'DI','32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d',40,'2026-01-04 12:00:00','2027-01-01 10:49:15.561000+00:00',NULL);
      INSERT INTO "versioned" VALUES(5,'ED','3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa',-50,'2026-01-05 12:00:00','2027-01-01 10:49:15.561000+00:00',NULL);
      CREATE INDEX _openetl_mark_13a0bc6b6e69 ON "upserted" (0 + 0) WHERE 0;
      CREATE INDEX _openetl_mark_394293ed6eb1 ON "appended" (0 + 0) WHERE 0;
      CREATE INDEX _openetl_mark_34fe49375808 ON "versioned" (0 + 0) WHERE 0;
      CREATE INDEX _openetl_mark_72e7dd11d864 ON "replaced" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server: null
