shown:
  store: null
  ok: true
  rejects:
  - key: keyed/orders
    id: 3618a685c44a4e3f
    step: validation
    reason: column "amount" is not at least 0.
    rejected_at: '2027-01-01T10:50:06+00:00'
    row:
      id: '3'
      name: CY
      email: d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e
      amount: '-30'
      updated_at: '2026-01-03 12:00:00.000000'
  - key: keyed/orders
    id: ff4a21d297026947
    step: validation
    reason: column "amount" is not at least 0.
    rejected_at: '2027-01-01T10:50:06+00:00'
    row:
      id: '5'
      name: ED
      email: 3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa
      amount: '-50'
      updated_at: '2026-01-05 12:00:00.000000'
  rows:
  - asset: doubtful/orders
    id: 5811967f540d300d249ab30ae681359a
    sent_at: '2027-01-01T10:50:08+00:00'
    row:
      id: 1
      name: ada
      email: ada@example.com
      amount: 10
      updated_at: '2026-01-01T12:00:00'
folder:
  files:
    names.csv: |
      name,amount
      ada,1.50
      ada,1.50
    openetl.yaml: |-
      {
       "pipelines": [
        {
         "id": "download",
         "source": {
          "adapter_id": "http",
          "credential_id": "server",
          "config": {
           "url": "http://127.0.0.1:24806/orders",
           "token_url": "http://127.0.0.1:24806/oauth/token",
           "key": "id",
           "incremental": {
            "since": "since"
           }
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
         },
         "error_handling": {
          "retry_interval": 1
         },
         "rate_limiting": {
          "requests_per_second": 5000
         }
        },
        {
         "id": "keyed",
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
          "adapter_id": "http",
          "credential_id": "server",
          "config": {
           "url": "http://127.0.0.1:24806/keyed",
           "token_url": "http://127.0.0.1:24806/oauth/token"
          }
         },
         "error_handling": {
          "on_error": "quarantine"
         },
         "rate_limiting": {
          "requests_per_second": 5000
         }
        },
        {
         "id": "keyless",
         "source": {
          "adapter_id": "file",
          "config": {
           "path": "names.csv"
          }
         },
         "target": {
          "adapter_id": "http",
          "credential_id": "server",
          "config": {
           "url": "http://127.0.0.1:24806/keyless",
           "token_url": "http://127.0.0.1:24806/oauth/token"
          }
         },
         "error_handling": {
          "retry_interval": 1
         },
         "rate_limiting": {
          "requests_per_second": 5000
         }
        },
        {
         "id": "doubtful",
         "source": {
          "adapter_id": "sqlite",
          "config": {
           "path": "source.db",
           "table": "orders"
          },
          "limit": 1
         },
         "target": {
          "adapter_id": "http",
          "credential_id": "server",
          "config": {
           "url": "http://127.0.0.1:24806/doubtful",
           "token_url": "http://127.0.0.1:24806/oauth/token"
          }
         },
         "error_handling": {
          "retry_interval": 1
         },
         "rate_limiting": {
          "requests_per_second": 5000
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
      INSERT INTO "entries" VALUES('tokens','94835298c46145ef8484111a','{"version":1,"access_token":"access-token-3d727ed9953a4d3486294f801fcdc3ad","refresh_token":"refresh-token-a5ed932c006849e5a1de72589c030b9b","expires_at":1798804206.0}');
      INSERT INTO "entries" VALUES('senders/da0519bc438edb85fd0ca0dd','b31844dc9ee56808ebf5d1b1','pipeline "keyed" from table "orders"');
      INSERT INTO "entries" VALUES('sent/b31844dc9ee56808ebf5d1b1','5811967f540d300d249ab30ae681359a','de23fedb551acd5915822d1fe25ca571');
      INSERT INTO "entries" VALUES('sent/b31844dc9ee56808ebf5d1b1','6aae64de37c7801ed7b8c69c25677220','1905bf904f523dba7dbef2ec0d5cb3b8');
      INSERT INTO "entries" VALUES('sent/b31844dc9ee56808ebf5d1b1','16c58582e9999f4308ba89acd46dca63','d6f7279d8d22f69cc3cc1e329ceaf1b1');
      INSERT INTO "entries" VALUES('rejects/b31844dc9ee56808ebf5d1b1','3618a685c44a4e3f','{"version":1,"step":"validation","reason":"column \"amount\" is not at least 0.","rejected_at":"2027-01-01T10:50:06+00:00","row":{"id":"3","name":"CY","email":"d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e","amount":"-30","updated_at":"2026-01-03 12:00:00.000000"},"key":"\"3\"","data":"eJy9U71qG0EQ/k46/SCuEEEEY1yIq2xw4SKVK4EjHBexE+MmYIgX34IX7s5naRVCjN/BZYpUeYKUwqVrkydwlfew1rN7cz75sARJke+4nZ+dmf12d9YYY97VgS4sOgjQRANt0gieTzbIatPo8wiaB6Ia0Kc/8oAp+28fjKGkTo/0Hy4PWAG4MjDJIqFl9FloiuKcKeUcs35A/2UYKRHLUx1uh+OLWGkZblqFTK0SOdYiycij5VcbkcVCpWTGKlFkp5M43gwjqYWKx+H25dUVWlTzPJOp1DFpTeLUpM+ihtHM8a1ZvtfMt8d8bYxIzifpHNdoVnJ9v5zr3v7RcHd4+DdM8YzrseMGb0DDqnE8G5bb9wpPexcyoSooeQYUf8L6x+U8v4jR6ZkYrb/Z2vh3rr77bA/13Pm2XNd0uae8hpVrzAcsU5HIXG+y/xX1ynx2jzwuvzbfT12uQa0HFeV7zns0cB1qY/7XHdk12+Rp55TcXdHRmzOvvJ8Ar/lFBY4n6r57Ex9QoEN2zt2+kXveo4cSARajW5FVP3N7eofFHfRZFuusV+K3KvUW2cU6g8r8oDJv0cDzfWGJXZWL4utztQvY3tj5NHyLF/DH5PjNEr9urr/t0mvP1N1Pks5HeARMf8hc","stage":1,"passed":"0a2e5c82695577b1cbe2c278","withheld":["email"],"sealed":"eJx1T8EKwyAMfVLbldJDD2XssI+o3Wz1tuMO+wmLCoMN9jn7WxfFsVLYwyTmJb7EEEJ4AegQ0aBFhRI13QiMUw7KavI8e6LJ+vSmJ67CLnV1WYOVMR5zb0RJ5p7m/kgcTzyNDe+sE9Finye3SQ0Fx4HCFV80lLdpi7jbLe/M8EOB/6g38bKqsY0OVj1WTZMdjFdCCTnTWQZllfOjX6ZBSyWMNka4s7aLlF6MWo/eSudOdhbCaxf/GbU+DxEj1w==","judged_by":null}');
      INSERT INTO "entries" VALUES('rejects/b31844dc9ee56808ebf5d1b1','ff4a21d297026947','{"version":1,"step":"validation","reason":"column \"amount\" is not at least 0.","rejected_at":"2027-01-01T10:50:06+00:00","row":{"id":"5","name":"ED","email":"3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa","amount":"-50","updated_at":"2026-01-05 12:00:00.000000"},"key":"\"5\"","data":"eJy9kzFP4zAUx/9pmxBVGSpUIYRuqDL1JIYODKgTAxXccKA7MSJxVmMJS0kaWhchIb4DIwPTfQpm5hOfgK8CvvccVw3RtdLdcM+K/d7ze87P9rMxxhw3gQ5Y2ogQwEdIGonXIhtkhdS3XA+aB5IG0KMv8YAn539+M4aS2l3SH20esA24lYF5kQgtkwuhKcrlPFHOudNP6buNEyVSOdbxMJ5dpUrLeJcVMrXK5EyLrCCPljccUaRC5WSmKlNk5/M03Y0TqYVKZ/Hw9u4OG7TmpJC51ClpATEF1FgamL5b3gbz3jveruPlGJFN5nmFNXlfsn5dz/rl5Gx0NPr+N6T4wHpu2eAdULdjLKfPbA81Tr4LmdEqWHJGFP/D6d/Wc16L6fhSTPt7g8//ztqyjWuoa893w1ZNx9WU5/P4yfHAjbnIZKkHzr9JtVLN7pLH5jeq9dRxa1DpQSXlnssajWyFcsz/uiP+Z0iesESyd0VHby695f1E2HIvKrKcaLbsm9jHQtpkl+z8Rl7dHj0sJcJqCWvjKn/13FgW73Lxn14tvl9bb5W9iB/U5ge1eRYfH/eFNXZ9XBXvV3Te2+gQf5QXUwoK9evnUWDvif2/AZ0UvI8=","stage":1,"passed":"0a2e5c82695577b1cbe2c278","withheld":["email"],"sealed":"eJx1T8sKwyAQHMmjIeSQQyg99CM0URNvPfbQnzAvKLTQz+nf2lUsDYEO7I47rrOrc869ANTwKFEhR4aCTgSWUg2qCsppzCRTNOFNQ1qOQ+iqowfLPJ9jr0dGsTzt/RG0NOg01r2jj0eFY5xcBTckKU5EV3xRUl2FLfxut7gzww8J/qPY8WVzx3Y+2PR0dp6H3qrRcDn3qxaTVCQpNQuxKiG51mYaRMtNqzpu+bi0Zln0ZMwgO22t/6f3+gAPIiNa","judged_by":null}');
      INSERT INTO "entries" VALUES('book/b31844dc9ee56808ebf5d1b1','book','{"version":1,"identity":["id"],"is_key":true,"steps":"eb58858682afcea9d2ffb948","kinds":{"id":"integer"},"columns":"/////9ACAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAUAAADoAQAApAEAAGQBAAC4AAAABAAAAD7+//8AAAEKFAAAAJwAAAAIAAAAGAAAAAAAAAAKAAAAdXBkYXRlZF9hdAAAAQAAAAQAAAA0/v//XAAAAAQAAABPAAAAeyJkaWFsZWN0Ijoic3FsaXRlIiwic3FsIjoidGltZXN0YW1wIiwidGV4dCI6InBsYWluIiwibGltaXQiOm51bGwsImRldGFpbHMiOnt9fQAHAAAAb3BlbmV0bAAAAAYACAAGAAYAAAAAAAIA7v7//wAAAQIUAAAAkAAAAAgAAAAUAAAAAAAAAAYAAABhbW91bnQAAAEAAAAEAAAA4P7//1wAAAAEAAAATQAAAHsiZGlhbGVjdCI6InNxbGl0ZSIsInNxbCI6IklOVEVHRVIiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6e319AAAABwAAAG9wZW5ldGwA2P7//wAAAAFAAAAA1P///wAAAQUQAAAAHAAAAAQAAAAAAAAABQAAAGVtYWlsAAAABAAEAAQAAAAQABQACAAGAAcADAAAABAAEAAAAAAAAQUQAAAAHAAAAAQAAAAAAAAABAAAAG5hbWUAAAAABAAGAAQAAAAAABIAGAAIAAYABwAMAAAAEAAUABIAAAAAAAECFAAAAJwAAAAIAAAAEAAAAAAAAAACAAAAaWQAAAEAAAAMAAAACAAMAAQACAAIAAAAXAAAAAQAAABNAAAAeyJkaWFsZWN0Ijoic3FsaXRlIiwic3FsIjoiSU5URUdFUiIsInRleHQiOiJwbGFpbiIsImxpbWl0IjpudWxsLCJkZXRhaWxzIjp7fX0AAAAHAAAAb3BlbmV0bAAIAAwACAAHAAgAAAAAAAABQAAAAAAAAAA=","state":{"version":1,"pipeline":"keyed","created":true,"shared":false,"mode":"append","soft_delete":false,"keys":[],"stamp":null,"read_at":"2027-01-01T10:50:06+00:00","window":null,"source_key":["id"],"load_id":"59f75676-6685-4780-8227-daa03edde0e1","synced_at":"2027-01-01T10:50:06+00:00","progress":null,"partition_column":null,"version_column":null,"multiplies":false,"steps":"eb58858682afcea9d2ffb948","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}},"is_forgotten":false}');
      INSERT INTO "entries" VALUES('senders/4a633533c2fbe59aedd3f9e6','f6ae8f042bfadee14eca51ae','pipeline "keyless" from table "names"');
      INSERT INTO "entries" VALUES('sent/f6ae8f042bfadee14eca51ae','a3d7dbef4ec7373f886db913675277cd/1','a3d7dbef4ec7373f886db913675277cd');
      INSERT INTO "entries" VALUES('sent/f6ae8f042bfadee14eca51ae','a3d7dbef4ec7373f886db913675277cd/2','a3d7dbef4ec7373f886db913675277cd');
      INSERT INTO "entries" VALUES('book/f6ae8f042bfadee14eca51ae','book','{"version":1,"identity":["name","amount"],"is_key":false,"steps":"","kinds":{"name":"text","amount":"number"},"columns":"/////7AAAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAIAAABQAAAABAAAAMj///8AAAEHEAAAACAAAAAEAAAAAAAAAAYAAABhbW91bnQAAAgADAAEAAgACAAAABIAAAACAAAAEAAUAAgABgAHAAwAAAAQABAAAAAAAAEFEAAAABwAAAAEAAAAAAAAAAQAAABuYW1lAAAAAAQABAAEAAAAAAAAAA==","state":{"version":1,"pipeline":"keyless","created":true,"shared":false,"mode":"append","soft_delete":false,"keys":[],"stamp":null,"read_at":"2027-01-01T10:50:06+00:00","window":null,"source_key":[],"load_id":"0ba7e532-23d7-4bc5-ac39-7ea61c24e159","synced_at":"2027-01-01T10:50:06+00:00","progress":null,"partition_column":null,"version_column":null,"multiplies":false,"steps":"","masks":{},"found_columns":{}},"is_forgotten":false}');
      INSERT INTO "entries" VALUES('book/7b5af79c2080679801dcdaad','book','{"version":1,"identity":["id"],"is_key":true,"steps":"","kinds":{"id":"integer"},"columns":"","state":null,"is_forgotten":false}');
      INSERT INTO "entries" VALUES('senders/6438d9f81e81188b612496c9','7b5af79c2080679801dcdaad','pipeline "doubtful" from table "orders"');
      INSERT INTO "entries" VALUES('sending/7b5af79c2080679801dcdaad','c60244d5-5bb9-4a16-be0d-13f2a55aa5fb','{"version":1,"id":"c60244d5-5bb9-4a16-be0d-13f2a55aa5fb","at":1798800608.494245,"marks":{"5811967f540d300d249ab30ae681359a":"6e936f30d89def31697746087c895654"},"rows":"[{\"id\":1,\"name\":\"ada\",\"email\":\"ada@example.com\",\"amount\":10,\"updated_at\":\"2026-01-01T12:00:00\"}]","is_intact":true}');
      COMMIT;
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
      INSERT INTO "_openetl_state" VALUES('t','download','_openetl_mark_fae018e51372','{"version":1,"pipeline":"download","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["id"],"stamp":null,"read_at":"2027-01-01T10:50:06+00:00","window":null,"source_key":[],"load_id":"ae57c55f367a4e0fad6b05ce978bce82","synced_at":"2027-01-01T10:50:06+00:00","progress":{"fingerprint":"341fb4edf4d903b0a576e339","watermark":"2026-01-05T12:00:00+00:00","pending":null,"newest":null,"position":{"version":1,"watermark":"2026-01-05T12:00:00+00:00","started":"2027-01-01T10:50:05.991880Z","was_quiet":false,"state":{}},"columns":"/////1ABAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAUAAADsAAAArAAAAIAAAABMAAAABAAAADj///8AAAEKEAAAACQAAAAEAAAAAAAAAAoAAAB1cGRhdGVkX2F0AAAIAAwABgAIAAgAAAAAAAIABAAAAAMAAABVVEMAfP///wAAAQIQAAAAGAAAAAQAAAAAAAAABgAAAGFtb3VudAAAcP///wAAAAFAAAAArP///wAAAQUQAAAAGAAAAAQAAAAAAAAABQAAAGVtYWlsAAAA2P///9T///8AAAEFEAAAABwAAAAEAAAAAAAAAAQAAABuYW1lAAAAAAQABAAEAAAAEAAUAAgABgAHAAwAAAAQABAAAAAAAAECEAAAABwAAAAEAAAAAAAAAAIAAABpZAAACAAMAAgABwAIAAAAAAAAAUAAAAA=","identity":null},"partition_column":null,"version_column":"updated_at","multiplies":false,"steps":"b20292d585a6d2f2bede8a82","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61"},"found_columns":{}}');
      CREATE TABLE "t" ("id" BIGINT NOT NULL, "name" TEXT, "email" TEXT, "amount" BIGINT, "updated_at" TIMESTAMPTZ, PRIMARY KEY ("id"));
      INSERT INTO "t" VALUES(1,'ADA','e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f',10,'2026-01-01 12:00:00+00:00');
      INSERT INTO "t" VALUES(2,'BO','48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972',20,'2026-01-02 12:00:00+00:00');
      INSERT INTO "t" VALUES(3,'CY','d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e',-30,'2026-01-03 12:00:00+00:00');
      INSERT INTO "t" VALUES(4,'DI','32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d',40,'2026-01-04 12:00:00+00:00');
      INSERT INTO "t" VALUES(5,'ED','3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa',-50,'2026-01-05 12:00:00+00:00');
      CREATE INDEX _openetl_mark_fae018e51372 ON "t" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server:
  rows:
  - id: 1
    name: ada
    email: ada@example.com
    amount: 10
    updated_at: '2026-01-01T12:00:00Z'
  - id: 2
    name: bo
    email: bo@example.com
    amount: 20
    updated_at: '2026-01-02T12:00:00Z'
  - id: 3
    name: cy
    email: cy@example.com
    amount: -30
    updated_at: '2026-01-03T12:00:00Z'
  - id: 4
    name: di
    email: di@example.com
    amount: 40
    updated_at: '2026-01-04T12:00:00Z'
  - id: 5
    name: ed
    email: ed@example.com
    amount: -50
    updated_at: '2026-01-05T12:00:00Z'
  refresh_tokens:
  - refresh-token-a5ed932c006849e5a1de72589c030b9b
