shown:
  staged: null
  ok: true
  rejects:
  - key: upserted/orders
    id: 3618a685c44a4e3f
    step: validation
    reason: column "amount" is not at least 0.
    rejected_at: '2027-01-01T10:52:33+00:00'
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
    rejected_at: '2027-01-01T10:52:33+00:00'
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
          "adapter_id": "elasticsearch",
          "config": {
           "url": "http://127.0.0.1:24804",
           "index": "upserted"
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
          "adapter_id": "elasticsearch",
          "config": {
           "url": "http://127.0.0.1:24804",
           "index": "appended"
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
          "adapter_id": "elasticsearch",
          "config": {
           "url": "http://127.0.0.1:24804",
           "index": "versioned"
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
          "adapter_id": "elasticsearch",
          "config": {
           "url": "http://127.0.0.1:24804",
           "index": "replaced"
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
  duckdb: {}
server:
  openetl-278ac2a499598b82-8a936199-appended:
    definition: '{"aliases": {"appended": {}}, "mappings": {"dynamic": "false", "properties": {"amount": {"type": "long"}, "email": {"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 8191}}}, "id": {"type": "long"}, "name": {"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 8191}}}, "updated_at": {"type": "date", "ignore_malformed": true}}}, "settings": {"index.creation_date": "1798800756870", "index.mapping.total_fields.limit": "1000", "index.number_of_replicas": "1", "index.number_of_shards": "1", "index.provided_name": "openetl-278ac2a499598b82-8a936199-appended", "index.replication.type": "DOCUMENT", "index.uuid": "oMPQIkzTQXuWickK98h2Uw", "index.version.created": "136407927"}}'
    documents: |-
      {
       "C7fh0KIBYpzLI0PUUsGL": {
        "id": 1,
        "name": "ADA",
        "email": "e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f",
        "amount": 10,
        "updated_at": "2026-01-01T12:00:00.000000"
       },
       "DLfh0KIBYpzLI0PUUsGX": {
        "id": 2,
        "name": "BO",
        "email": "48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972",
        "amount": 20,
        "updated_at": "2026-01-02T12:00:00.000000"
       },
       "Dbfh0KIBYpzLI0PUUsGX": {
        "id": 3,
        "name": "CY",
        "email": "d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e",
        "amount": -30,
        "updated_at": "2026-01-03T12:00:00.000000"
       },
       "Drfh0KIBYpzLI0PUUsGX": {
        "id": 4,
        "name": "DI",
        "email": "32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d",
        "amount": 40,
        "updated_at": "2026-01-04T12:00:00.000000"
       },
       "D7fh0KIBYpzLI0PUUsGX": {
        "id": 5,
        "name": "ED",
        "email": "3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa",
        "amount": -50,
        "updated_at": "2026-01-05T12:00:00.000000"
       }
      }
  openetl-6c1aa50442a93e42-366ec935-replaced:
    definition: '{"aliases": {"replaced": {}}, "mappings": {"dynamic": "false", "properties": {"id": {"type": "long"}, "name": {"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 8191}}}}}, "settings": {"index.creation_date": "1798800761785", "index.mapping.total_fields.limit": "1000", "index.number_of_replicas": "1", "index.number_of_shards": "1", "index.provided_name": "openetl-6c1aa50442a93e42-366ec935-replaced", "index.replication.type": "DOCUMENT", "index.uuid": "pKDybtXTR6u8Abw1gRF78Q", "index.version.created": "136407927"}}'
    documents: |-
      {
       "ELfh0KIBYpzLI0PUZsEy": {
        "id": 101,
        "name": "OLD"
       }
      }
  openetl-8098a1d643564bcc-b5a6a483-versioned:
    definition: '{"aliases": {"versioned": {}}, "mappings": {"dynamic": "false", "properties": {"_openetl_valid_from": {"type": "date", "ignore_malformed": true}, "_openetl_valid_to": {"type": "date", "ignore_malformed": true}, "amount": {"type": "long"}, "email": {"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 8191}}}, "id": {"type": "long"}, "name": {"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 8191}}}, "updated_at": {"type": "date", "ignore_malformed": true}}}, "settings": {"index.creation_date": "1798800759138", "index.mapping.total_fields.limit": "1000", "index.number_of_replicas": "1", "index.number_of_shards": "1", "index.provided_name": "openetl-8098a1d643564bcc-b5a6a483-versioned", "index.replication.type": "DOCUMENT", "index.uuid": "vT_vb9fuQQWtYhvZ_5FWtw", "index.version.created": "136407927"}}'
    documents: |-
      {
       "[1,\"2027-01-01T10:52:38.993000+00:00\"]": {
        "id": 1,
        "name": "ADA",
        "email": "e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f",
        "amount": 10,
        "updated_at": "2026-01-01T12:00:00.000000",
        "_openetl_valid_from": "2027-01-01T10:52:38.993000+00:00",
        "_openetl_valid_to": null
       },
       "[2,\"2027-01-01T10:52:38.993000+00:00\"]": {
        "id": 2,
        "name": "BO",
        "email": "48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972",
        "amount": 20,
        "updated_at": "2026-01-02T12:00:00.000000",
        "_openetl_valid_from": "2027-01-01T10:52:38.993000+00:00",
        "_openetl_valid_to": null
       },
       "[3,\"2027-01-01T10:52:38.993000+00:00\"]": {
        "id": 3,
        "name": "CY",
        "email": "d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e",
        "amount": -30,
        "updated_at": "2026-01-03T12:00:00.000000",
        "_openetl_valid_from": "2027-01-01T10:52:38.993000+00:00",
        "_openetl_valid_to": null
       },
       "[4,\"2027-01-01T10:52:38.993000+00:00\"]": {
        "id": 4,
        "name": "DI",
        "email": "32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d",
        "amount": 40,
        "updated_at": "2026-01-04T12:00:00.000000",
        "_openetl_valid_from": "2027-01-01T10:52:38.993000+00:00",
        "_openetl_valid_to": null
       },
       "[5,\"2027-01-01T10:52:38.993000+00:00\"]": {
        "id": 5,
        "name": "ED",
        "email": "3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa",
        "amount": -50,
        "updated_at": "2026-01-05T12:00:00.000000",
        "_openetl_valid_from": "2027-01-01T10:52:38.993000+00:00",
        "_openetl_valid_to": null
       }
      }
  openetl-9df4719f5649e111-92933d15-upserted:
    definition: '{"aliases": {"upserted": {}}, "mappings": {"dynamic": "false", "properties": {"amount": {"type": "long"}, "email": {"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 8191}}}, "id": {"type": "long"}, "name": {"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 8191}}}, "updated_at": {"type": "date", "ignore_malformed": true}}}, "settings": {"index.creation_date": "1798800752958", "index.mapping.total_fields.limit": "1000", "index.number_of_replicas": "1", "index.number_of_shards": "1", "index.provided_name": "openetl-9df4719f5649e111-92933d15-upserted", "index.replication.type": "DOCUMENT", "index.uuid": "KhNPHtUNTgiDLU6Qef2HEA", "index.version.created": "136407927"}}'
    documents: |-
      {
       "1": {
        "id": 1,
        "name": "ADA",
        "email": "e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f",
        "amount": 10,
        "updated_at": "2026-01-01T12:00:00.000000"
       },
       "2": {
        "id": 2,
        "name": "BO",
        "email": "48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972",
        "amount": 20,
        "updated_at": "2026-01-02T12:00:00.000000"
       },
       "4": {
        "id": 4,
        "name": "DI",
        "email": "32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d",
        "amount": 40,
        "updated_at": "2026-01-04T12:00:00.000000"
       }
      }
  openetl-state:
    definition: '{"aliases": {}, "mappings": {"enabled": false}, "settings": {"index.auto_expand_replicas": "0-1", "index.creation_date": "1798800750995", "index.hidden": "true", "index.number_of_replicas": "0", "index.number_of_shards": "1", "index.provided_name": "openetl-state", "index.replication.type": "DOCUMENT", "index.uuid": "bHpsVIRNTD2K6_3nCxQ4Bw", "index.version.created": "136407927"}}'
    documents: |-
      {
       "book:vT_vb9fuQQWtYhvZ_5FWtw": {
        "text": "{\"version\":1,\"columns\":\"/////+ABAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAcAAAB4AQAAOAEAAAwBAADYAAAAnAAAAEwAAAAEAAAAtP7//wAAAQoQAAAAJAAAAAQAAAAAAAAAEQAAAF9vcGVuZXRsX3ZhbGlkX3RvAAAAvP///wAAAgAEAAAAAwAAAFVUQwD4/v//AAABChAAAAAsAAAABAAAAAAAAAATAAAAX29wZW5ldGxfdmFsaWRfZnJvbQAIAAwABgAIAAgAAAAAAAIABAAAAAMAAABVVEMARP///wAAAQoQAAAAJAAAAAQAAAAAAAAACgAAAHVwZGF0ZWRfYXQAAAAABgAIAAYABgAAAAAAAgB8////AAABAhAAAAAYAAAABAAAAAAAAAAGAAAAYW1vdW50AABw////AAAAAUAAAACs////AAABBRAAAAAYAAAABAAAAAAAAAAFAAAAZW1haWwAAADY////1P///wAAAQUQAAAAHAAAAAQAAAAAAAAABAAAAG5hbWUAAAAABAAEAAQAAAAQABQACAAGAAcADAAAABAAEAAAAAAAAQIQAAAAHAAAAAQAAAAAAAAAAgAAAGlkAAAIAAwACAAHAAgAAAAAAAABQAAAAAAAAAA=\",\"keys\":[\"id\",\"_openetl_valid_from\"],\"as_text\":[],\"states\":{\"versioned\":\"{\\\"version\\\":1,\\\"pipeline\\\":\\\"versioned\\\",\\\"created\\\":true,\\\"shared\\\":false,\\\"mode\\\":\\\"history\\\",\\\"soft_delete\\\":false,\\\"keys\\\":[\\\"id\\\",\\\"_openetl_valid_from\\\"],\\\"stamp\\\":\\\"2027-01-01T10:52:38.993000+00:00\\\",\\\"read_at\\\":\\\"2027-01-01T10:52:38+00:00\\\",\\\"window\\\":null,\\\"source_key\\\":[],\\\"load_id\\\":\\\"69b2d7257cd94d43aa4cf03639513231\\\",\\\"synced_at\\\":\\\"2027-01-01T10:52:39+00:00\\\",\\\"progress\\\":{\\\"fingerprint\\\":\\\"3e5f656872aa045e3f08db7c\\\",\\\"watermark\\\":\\\"2026-01-05T12:00:00\\\",\\\"pending\\\":null,\\\"newest\\\":\\\"2026-01-05T12:00:00+00:00\\\",\\\"position\\\":null,\\\"columns\\\":null,\\\"identity\\\":null},\\\"partition_column\\\":null,\\\"version_column\\\":\\\"updated_at\\\",\\\"multiplies\\\":false,\\\"steps\\\":\\\"b20292d585a6d2f2bede8a82\\\",\\\"masks\\\":{\\\"email\\\":\\\"1:b89148f6f86ba063e449c49acaccaa61\\\"},\\\"found_columns\\\":{}}\"},\"rejects\":{}}"
       },
       "book:KhNPHtUNTgiDLU6Qef2HEA": {
        "text": "{\"version\":1,\"columns\":\"/////0gBAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAUAAADgAAAAoAAAAHQAAABAAAAABAAAAET///8AAAEKEAAAACQAAAAEAAAAAAAAAAoAAAB1cGRhdGVkX2F0AAAAAAYACAAGAAYAAAAAAAIAfP///wAAAQIQAAAAGAAAAAQAAAAAAAAABgAAAGFtb3VudAAAcP///wAAAAFAAAAArP///wAAAQUQAAAAGAAAAAQAAAAAAAAABQAAAGVtYWlsAAAA2P///9T///8AAAEFEAAAABwAAAAEAAAAAAAAAAQAAABuYW1lAAAAAAQABAAEAAAAEAAUAAgABgAHAAwAAAAQABAAAAAAAAECEAAAABwAAAAEAAAAAAAAAAIAAABpZAAACAAMAAgABwAIAAAAAAAAAUAAAAAAAAAA\",\"keys\":[\"id\"],\"as_text\":[],\"states\":{\"upserted\":\"{\\\"version\\\":1,\\\"pipeline\\\":\\\"upserted\\\",\\\"created\\\":true,\\\"shared\\\":false,\\\"mode\\\":\\\"upsert\\\",\\\"soft_delete\\\":false,\\\"keys\\\":[\\\"id\\\"],\\\"stamp\\\":null,\\\"read_at\\\":\\\"2027-01-01T10:52:32+00:00\\\",\\\"window\\\":null,\\\"source_key\\\":[],\\\"load_id\\\":\\\"e1ed8657fcbd42d7add20e16492f0c83\\\",\\\"synced_at\\\":\\\"2027-01-01T10:52:32+00:00\\\",\\\"progress\\\":{\\\"fingerprint\\\":\\\"def52332204d16f2ed3c8437\\\",\\\"watermark\\\":\\\"2026-01-05T12:00:00\\\",\\\"pending\\\":null,\\\"newest\\\":\\\"2026-01-05T12:00:00+00:00\\\",\\\"position\\\":null,\\\"columns\\\":null,\\\"identity\\\":null},\\\"partition_column\\\":null,\\\"version_column\\\":\\\"updated_at\\\",\\\"multiplies\\\":false,\\\"steps\\\":\\\"eb58858682afcea9d2ffb948\\\",\\\"masks\\\":{\\\"email\\\":\\\"1:b89148f6f86ba063e449c49acaccaa61\\\"},\\\"found_columns\\\":{}}\"},\"rejects\":{\"upserted\":[\"rejects:efc859e77bca413d86cf0ab5ccf8ca99\"]}}"
       },
       "book:oMPQIkzTQXuWickK98h2Uw": {
        "text": "{\"version\":1,\"columns\":\"/////0gBAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAUAAADgAAAAoAAAAHQAAABAAAAABAAAAET///8AAAEKEAAAACQAAAAEAAAAAAAAAAoAAAB1cGRhdGVkX2F0AAAAAAYACAAGAAYAAAAAAAIAfP///wAAAQIQAAAAGAAAAAQAAAAAAAAABgAAAGFtb3VudAAAcP///wAAAAFAAAAArP///wAAAQUQAAAAGAAAAAQAAAAAAAAABQAAAGVtYWlsAAAA2P///9T///8AAAEFEAAAABwAAAAEAAAAAAAAAAQAAABuYW1lAAAAAAQABAAEAAAAEAAUAAgABgAHAAwAAAAQABAAAAAAAAECEAAAABwAAAAEAAAAAAAAAAIAAABpZAAACAAMAAgABwAIAAAAAAAAAUAAAAAAAAAA\",\"keys\":[],\"as_text\":[],\"states\":{\"appended\":\"{\\\"version\\\":1,\\\"pipeline\\\":\\\"appended\\\",\\\"created\\\":true,\\\"shared\\\":false,\\\"mode\\\":\\\"append\\\",\\\"soft_delete\\\":false,\\\"keys\\\":[],\\\"stamp\\\":null,\\\"read_at\\\":\\\"2027-01-01T10:52:36+00:00\\\",\\\"window\\\":null,\\\"source_key\\\":[\\\"id\\\"],\\\"load_id\\\":\\\"794a10e94ee9451a807fcd1e1f7b2d4a\\\",\\\"synced_at\\\":\\\"2027-01-01T10:52:36+00:00\\\",\\\"progress\\\":{\\\"fingerprint\\\":\\\"3e5f656872aa045e3f08db7c\\\",\\\"watermark\\\":\\\"2026-01-05T12:00:00\\\",\\\"pending\\\":null,\\\"newest\\\":\\\"2026-01-05T12:00:00+00:00\\\",\\\"position\\\":null,\\\"columns\\\":null,\\\"identity\\\":[\\\"id\\\",\\\"name\\\",\\\"email\\\",\\\"amount\\\",\\\"updated_at\\\"]},\\\"partition_column\\\":null,\\\"version_column\\\":\\\"updated_at\\\",\\\"multiplies\\\":false,\\\"steps\\\":\\\"b20292d585a6d2f2bede8a82\\\",\\\"masks\\\":{\\\"email\\\":\\\"1:b89148f6f86ba063e449c49acaccaa61\\\"},\\\"found_columns\\\":{}}\"},\"rejects\":{}}"
       },
       "book:pKDybtXTR6u8Abw1gRF78Q": {
        "text": "{\"version\":1,\"columns\":\"/////6gAAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAIAAABEAAAABAAAANT///8AAAEFEAAAABwAAAAEAAAAAAAAAAQAAABuYW1lAAAAAAQABAAEAAAAEAAUAAgABgAHAAwAAAAQABAAAAAAAAECEAAAABwAAAAEAAAAAAAAAAIAAABpZAAACAAMAAgABwAIAAAAAAAAAUAAAAA=\",\"keys\":[],\"as_text\":[],\"states\":{\"replaced\":\"{\\\"version\\\":1,\\\"pipeline\\\":\\\"replaced\\\",\\\"created\\\":true,\\\"shared\\\":false,\\\"mode\\\":\\\"replace\\\",\\\"soft_delete\\\":false,\\\"keys\\\":[],\\\"stamp\\\":null,\\\"read_at\\\":\\\"2027-01-01T10:52:41+00:00\\\",\\\"window\\\":null,\\\"source_key\\\":[],\\\"load_id\\\":\\\"764daa35b4ef4dc3a64b27721940c6e4\\\",\\\"synced_at\\\":\\\"2027-01-01T10:52:41+00:00\\\",\\\"progress\\\":null,\\\"partition_column\\\":null,\\\"version_column\\\":null,\\\"multiplies\\\":false,\\\"steps\\\":\\\"0a2e5c82695577b1cbe2c278\\\",\\\"masks\\\":{},\\\"found_columns\\\":{}}\"},\"rejects\":{}}"
       },
       "rejects:efc859e77bca413d86cf0ab5ccf8ca99": {
        "text": "{\"3618a685c44a4e3f\": \"{\\\"version\\\":1,\\\"step\\\":\\\"validation\\\",\\\"reason\\\":\\\"column \\\\\\\"amount\\\\\\\" is not at least 0.\\\",\\\"rejected_at\\\":\\\"2027-01-01T10:52:33+00:00\\\",\\\"row\\\":{\\\"id\\\":\\\"3\\\",\\\"name\\\":\\\"CY\\\",\\\"email\\\":\\\"d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e\\\",\\\"amount\\\":\\\"-30\\\",\\\"updated_at\\\":\\\"2026-01-03 12:00:00.000000\\\"},\\\"key\\\":\\\"\\\\\\\"3\\\\\\\"\\\",\\\"data\\\":\\\"eJy9U71qG0EQ/k46/SCuEEEEY1yIq2xw4SKVK4EjHBexE+MmYIgX34IX7s5naRVCjN/BZYpUeYKUwqVrkydwlfew1rN7cz75sARJke+4nZ+dmf12d9YYY97VgS4sOgjQRANt0gieTzbIatPo8wiaB6Ia0Kc/8oAp+28fjKGkTo/0Hy4PWAG4MjDJIqFl9FloiuKcKeUcs35A/2UYKRHLUx1uh+OLWGkZblqFTK0SOdYiycij5VcbkcVCpWTGKlFkp5M43gwjqYWKx+H25dUVWlTzPJOp1DFpTeLUpM+ihtHM8a1ZvtfMt8d8bYxIzifpHNdoVnJ9v5zr3v7RcHd4+DdM8YzrseMGb0DDqnE8G5bb9wpPexcyoSooeQYUf8L6x+U8v4jR6ZkYrb/Z2vh3rr77bA/13Pm2XNd0uae8hpVrzAcsU5HIXG+y/xX1ynx2jzwuvzbfT12uQa0HFeV7zns0cB1qY/7XHdk12+Rp55TcXdHRmzOvvJ8Ar/lFBY4n6r57Ex9QoEN2zt2+kXveo4cSARajW5FVP3N7eofFHfRZFuusV+K3KvUW2cU6g8r8oDJv0cDzfWGJXZWL4utztQvY3tj5NHyLF/DH5PjNEr9urr/t0mvP1N1Pks5HeARMf8hc\\\",\\\"stage\\\":1,\\\"passed\\\":\\\"0a2e5c82695577b1cbe2c278\\\",\\\"withheld\\\":[\\\"email\\\"],\\\"sealed\\\":\\\"eJx1T8EKwyAMfVLbldJDD2XssI+o3Wz1tuMO+wmLCoMN9jn7WxfFsVLYwyTmJb7EEEJ4AegQ0aBFhRI13QiMUw7KavI8e6LJ+vSmJ67CLnV1WYOVMR5zb0RJ5p7m/kgcTzyNDe+sE9Finye3SQ0Fx4HCFV80lLdpi7jbLe/M8EOB/6g38bKqsY0OVj1WTZMdjFdCCTnTWQZllfOjX6ZBSyWMNka4s7aLlF6MWo/eSudOdhbCaxf/GbU+DxEj1w==\\\",\\\"judged_by\\\":null}\", \"ff4a21d297026947\": \"{\\\"version\\\":1,\\\"step\\\":\\\"validation\\\",\\\"reason\\\":\\\"column \\\\\\\"amount\\\\\\\" is not at least 0.\\\",\\\"rejected_at\\\":\\\"2027-01-01T10:52:33+00:00\\\",\\\"row\\\":{\\\"id\\\":\\\"5\\\",\\\"name\\\":\\\"ED\\\",\\\"email\\\":\\\"3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa\\\",\\\"amount\\\":\\\"-50\\\",\\\"updated_at\\\":\\\"2026-01-05 12:00:00.000000\\\"},\\\"key\\\":\\\"\\\\\\\"5\\\\\\\"\\\",\\\"data\\\":\\\"eJy9kzFP4zAUx/9pmxBVGSpUIYRuqDL1JIYODKgTAxXccKA7MSJxVmMJS0kaWhchIb4DIwPTfQpm5hOfgK8CvvccVw3RtdLdcM+K/d7ze87P9rMxxhw3gQ5Y2ogQwEdIGonXIhtkhdS3XA+aB5IG0KMv8YAn539+M4aS2l3SH20esA24lYF5kQgtkwuhKcrlPFHOudNP6buNEyVSOdbxMJ5dpUrLeJcVMrXK5EyLrCCPljccUaRC5WSmKlNk5/M03Y0TqYVKZ/Hw9u4OG7TmpJC51ClpATEF1FgamL5b3gbz3jveruPlGJFN5nmFNXlfsn5dz/rl5Gx0NPr+N6T4wHpu2eAdULdjLKfPbA81Tr4LmdEqWHJGFP/D6d/Wc16L6fhSTPt7g8//ztqyjWuoa893w1ZNx9WU5/P4yfHAjbnIZKkHzr9JtVLN7pLH5jeq9dRxa1DpQSXlnssajWyFcsz/uiP+Z0iesESyd0VHby695f1E2HIvKrKcaLbsm9jHQtpkl+z8Rl7dHj0sJcJqCWvjKn/13FgW73Lxn14tvl9bb5W9iB/U5ge1eRYfH/eFNXZ9XBXvV3Te2+gQf5QXUwoK9evnUWDvif2/AZ0UvI8=\\\",\\\"stage\\\":1,\\\"passed\\\":\\\"0a2e5c82695577b1cbe2c278\\\",\\\"withheld\\\":[\\\"email\\\"],\\\"sealed\\\":\\\"eJx1T8sKwyAQHMmjIeSQQyg99CM0URNvPfbQnzAvKLTQz+nf2lUsDYEO7I47rrOrc869ANTwKFEhR4aCTgSWUg2qCsppzCRTNOFNQ1qOQ+iqowfLPJ9jr0dGsTzt/RG0NOg01r2jj0eFY5xcBTckKU5EV3xRUl2FLfxut7gzww8J/qPY8WVzx3Y+2PR0dp6H3qrRcDn3qxaTVCQpNQuxKiG51mYaRMtNqzpu+bi0Zln0ZMwgO22t/6f3+gAPIiNa\\\",\\\"judged_by\\\":null}\"}"
       }
      }
