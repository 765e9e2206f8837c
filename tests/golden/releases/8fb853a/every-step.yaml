shown: {}
folder:
  files:
    openetl.yaml: |-
      {
       "pipelines": [
        {
         "id": "p",
         "source": {
          "adapter_id": "sqlite",
          "config": {
           "path": "source.db",
           "table": "orders"
          },
          "transform": [
           {
            "type": "concat",
            "options": {
             "properties": [
              "name",
              "id"
             ],
             "to": "label",
             "glue": "-"
            }
           },
           {
            "type": "uppercase",
            "options": {
             "field": "name",
             "to": "upper"
            }
           },
           {
            "type": "lowercase",
            "options": {
             "field": "upper",
             "to": "lower"
            }
           },
           {
            "type": "trim",
            "options": {
             "field": "name",
             "to": "trimmed"
            }
           },
           {
            "type": "split",
            "options": {
             "field": "label",
             "delimiter": "-",
             "to": "parts"
            }
           },
           {
            "type": "replace",
            "options": {
             "field": "label",
             "search": "-",
             "replace": ".",
             "literal": true,
             "to": "dotted"
            }
           },
           {
            "type": "addPrefix",
            "options": {
             "field": "id",
             "prefix": "C-",
             "to": "prefixed"
            }
           },
           {
            "type": "addSuffix",
            "options": {
             "field": "id",
             "suffix": ",5",
             "to": "suffixed"
            }
           },
           {
            "type": "extract",
            "options": {
             "field": "name",
             "pattern": "(.)",
             "to": "initial"
            }
           },
           {
            "type": "extract",
            "options": {
             "field": "name",
             "start": 1,
             "end": 2,
             "to": "second"
            }
           },
           {
            "type": "toNumber",
            "options": {
             "field": "suffixed",
             "decimal_separator": ",",
             "to": "number"
            }
           },
           {
            "type": "assignation",
            "options": {
             "value": "01/03/2026 10:30",
             "output_column": "spelled"
            }
           },
           {
            "type": "cast",
            "options": {
             "field": "spelled",
             "type": "timestamptz",
             "format": "%d/%m/%Y %H:%M",
             "timezone": "Europe/Oslo",
             "to": "moment"
            }
           },
           {
            "type": "renameKey",
            "options": {
             "from": "trimmed",
             "to": "nickname"
            }
           },
           {
            "type": "mergeObjects",
            "options": {
             "fields": [
              "initial",
              "second"
             ],
             "to": "letters"
            }
           },
           {
            "type": "flatten",
            "options": {
             "field": "letters",
             "separator": "__",
             "max_depth": 2
            }
           },
           {
            "type": "explode",
            "options": {
             "field": "parts",
             "to": "part",
             "index": "place",
             "keep_empty": false
            }
           },
           {
            "type": "filter",
            "options": {
             "op": "OR",
             "filters": [
              {
               "field": "place",
               "operator": "=",
               "value": 0
              },
              {
               "field": "part",
               "operator": "IS NULL"
              }
             ]
            }
           },
           {
            "type": "deduplicate",
            "options": {
             "keys": [
              "id"
             ],
             "keep": "last"
            }
           },
           {
            "type": "equality",
            "options": {
             "input_column": "amount",
             "output_column": "copied"
            }
           },
           {
            "type": "concatenation",
            "options": {
             "input_columns": [
              "name",
              "upper"
             ],
             "separator": "/",
             "output_column": "joined"
            }
           },
           {
            "type": "arithmetic",
            "options": {
             "input_columns": [
              "amount",
              "id"
             ],
             "operator": "+",
             "output_column": "summed"
            }
           },
           {
            "type": "comparison",
            "options": {
             "input_column": "amount",
             "operator": ">",
             "value": 15,
             "output_column": "is_large"
            }
           },
           {
            "type": "switching",
            "options": {
             "switch_column": "id",
             "mapping": {
              "1": "name"
             },
             "default_column": "upper",
             "output_column": "chosen"
            }
           },
           {
            "type": "switching",
            "options": {
             "switch_column": "id",
             "mapping": {
              "1": "name"
             },
             "default_value": "none",
             "output_column": "picked"
            }
           },
           {
            "type": "casting",
            "options": {
             "input_column": "spelled",
             "target_type": "timestamp",
             "format": "%d/%m/%Y %H:%M",
             "output_column": "day"
            }
           },
           {
            "type": "application",
            "options": {
             "input_columns": [
              "id"
             ],
             "function_str": "lambda r: r['id'] + 1",
             "output_column": "following"
            }
           },
           {
            "type": "python",
            "options": {
             "function": "steps:double",
             "input": "row",
             "fields": [
              "amount"
             ]
            }
           },
           {
            "type": "drop",
            "options": {
             "fields": [
              "spelled",
              "place"
             ]
            }
           }
          ],
          "validation": {
           "coerce": true,
           "schema": {
            "id": "integer",
            "name": {
             "type": "text",
             "required": true,
             "min_length": 1,
             "max_length": 9,
             "pattern": "\\w+"
            },
            "amount": {
             "min": -99,
             "max": 99
            },
            "is_large": {
             "allowed": [
              true,
              false
             ]
            }
           }
          },
          "masking": [
           {
            "field": "email",
            "type": "hash",
            "options": {
             "key": "${MASK_KEY}"
            }
           },
           {
            "field": "dotted",
            "type": "hash",
            "options": {
             "keyed": false
            }
           },
           {
            "field": "lower",
            "type": "redact"
           },
           {
            "field": "joined",
            "type": "partial"
           },
           {
            "field": "nickname",
            "type": "fake",
            "options": {
             "key": "${MASK_KEY}",
             "provider": "first_name"
            }
           },
           {
            "field": "prefixed",
            "type": "encrypt",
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
          },
          "transform": [
           {
            "type": "select",
            "options": {
             "fields": [
              "id",
              "name",
              "email",
              "prefixed",
              "nickname",
              "dotted",
              "doubled",
              "updated_at",
              "amount"
             ]
            }
           }
          ],
          "fields": [
           "id",
           "name",
           "email",
           "prefixed",
           "nickname",
           "dotted",
           "doubled",
           "updated_at"
          ],
          "upsert": {
           "keys": [
            "id"
           ]
          }
         },
         "hooks": {
          "onbeforesend": "steps:keep"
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
      INSERT INTO "_openetl_state" VALUES('t','p','_openetl_mark_baf7cff1684f','{"version":1,"pipeline":"p","created":true,"shared":false,"mode":"upsert","soft_delete":false,"keys":["id"],"stamp":null,"read_at":"2027-01-01T10:51:01+00:00","window":null,"source_key":[],"load_id":"7a3e5d9ab7844a058c9575a79093ebd9","synced_at":"2027-01-01T10:51:02+00:00","progress":{"fingerprint":"6d8e67610d6763712a66bc06","watermark":"2026-01-05T12:00:00","pending":null,"newest":"2026-01-05T12:00:00+00:00","position":null,"columns":null,"identity":null},"partition_column":null,"version_column":"updated_at","multiplies":true,"steps":"12773695c8ce44da555dbfbd","masks":{"email":"1:b89148f6f86ba063e449c49acaccaa61","dotted":"1:27567a16e80435f16e98f2ab952487c9","lower":"1:c78b55e0f2e560dd9ffa0b8bcb91b994","joined":"1:75196da6c18c57d65f8e54f6e6042b7a","nickname":"1:b2b543824f5aa73fb1a56550f36e7bbc","prefixed":"1:ca81bcef6c8da927883cda31d6d58acd"},"found_columns":{"10":"/////+AFAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAABAAAAD8BAAAPAQAAJADAADkAgAAMAIAAAQCAADIAQAAnAEAAHABAAAYAQAA7AAAALwAAACMAAAAYAAAADQAAAAEAAAAOP7//wAAAQMQAAAAGAAAAAQAAAAAAAAABgAAAG51bWJlcgAAgv3//wAAAgBk/v//AAABBRAAAAAYAAAABAAAAAAAAAAGAAAAc2Vjb25kAABY/P//jP7//wAAAQUQAAAAGAAAAAQAAAAAAAAABwAAAGluaXRpYWwAgPz//7T+//8AAAEFEAAAABwAAAAEAAAAAAAAAAgAAABzdWZmaXhlZAAAAACs/P//4P7//wAAAQUQAAAAHAAAAAQAAAAAAAAACAAAAHByZWZpeGVkAAAAANj8//8M////AAABBRAAAAAYAAAABAAAAAAAAAAGAAAAZG90dGVkAAAA/f//NP///wAAAQwUAAAAHAAAAAQAAAABAAAAFAAAAAUAAABwYXJ0cwAAACz9//9g////AAABBRAAAAAYAAAABAAAAAAAAAAEAAAAaXRlbQAAAABU/f//iP///wAAAQUQAAAAGAAAAAQAAAAAAAAABwAAAHRyaW1tZWQAfP3//7D///8AAAEFEAAAABgAAAAEAAAAAAAAAAUAAABsb3dlcgAAAKT9///Y////AAABBRAAAAAYAAAABAAAAAAAAAAFAAAAdXBwZXIAAADM/f//EAAUAAgABgAHAAwAAAAQABAAAAAAAAEFEAAAABgAAAAEAAAAAAAAAAUAAABsYWJlbAAAAAT+//9W/f//AAABChQAAACcAAAACAAAABgAAAAAAAAACgAAAHVwZGF0ZWRfYXQAAAEAAAAEAAAATP3//1wAAAAEAAAATwAAAHsiZGlhbGVjdCI6InNxbGl0ZSIsInNxbCI6InRpbWVzdGFtcCIsInRleHQiOiJwbGFpbiIsImxpbWl0IjpudWxsLCJkZXRhaWxzIjp7fX0ABwAAAG9wZW5ldGwAAAAGAAgABgAGAAAAAAACAAb+//8AAAECFAAAAJAAAAAIAAAAFAAAAAAAAAAGAAAAYW1vdW50AAABAAAABAAAAPj9//9cAAAABAAAAE0AAAB7ImRpYWxlY3QiOiJzcWxpdGUiLCJzcWwiOiJJTlRFR0VSIiwidGV4dCI6InBsYWluIiwibGltaXQiOm51bGwsImRldGFpbHMiOnt9fQAAAAcAAABvcGVuZXRsAPD9//8AAAABQAAAAK7+//8AAAEFFAAAAJgAAAAIAAAAFAAAAAAAAAAFAAAAZW1haWwAAAABAAAABAAAAKD+//9gAAAABAAAAFEAAAB7ImRpYWxlY3QiOiJzcWxpdGUiLCJzcWwiOiJ2YXJjaGFyKDQwKSIsInRleHQiOiJwbGFpbiIsImxpbWl0IjpudWxsLCJkZXRhaWxzIjp7fX0AAAAHAAAAb3BlbmV0bAAEAAQABAAAAFb///8AAAEFFAAAAJgAAAAIAAAAFAAAAAAAAAAEAAAAbmFtZQAAAAABAAAABAAAAEj///9gAAAABAAAAFEAAAB7ImRpYWxlY3QiOiJzcWxpdGUiLCJzcWwiOiJ2YXJjaGFyKDIwKSIsInRleHQiOiJwbGFpbiIsImxpbWl0IjpudWxsLCJkZXRhaWxzIjp7fX0AAAAHAAAAb3BlbmV0bAAEAAYABAAAAAAAEgAYAAgABgAHAAwAAAAQABQAEgAAAAAAAQIUAAAAnAAAAAgAAAAQAAAAAAAAAAIAAABpZAAAAQAAAAwAAAAIAAwABAAIAAgAAABcAAAABAAAAE0AAAB7ImRpYWxlY3QiOiJzcWxpdGUiLCJzcWwiOiJJTlRFR0VSIiwidGV4dCI6InBsYWluIiwibGltaXQiOm51bGwsImRldGFpbHMiOnt9fQAAAAcAAABvcGVuZXRsAAgADAAIAAcACAAAAAAAAAFAAAAA","18":"/////8gGAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAABUAAADkBQAAJAUAAHgEAADMAwAAGAMAAOwCAACwAgAAhAIAAFQCAAAoAgAA9AEAAMgBAACYAQAAaAEAADwBAAAQAQAA4AAAALQAAABwAAAAOAAAAAQAAABk/f//AAABBRAAAAAgAAAABAAAAAAAAAAPAAAAbGV0dGVyc19fc2Vjb25kAGD7//+U/f//AAABBRAAAAAkAAAABAAAAAAAAAAQAAAAbGV0dGVyc19faW5pdGlhbAAAAACU+///yP3//wAAAQoQAAAAIAAAAAQAAAAAAAAABgAAAG1vbWVudAAACAAMAAYACAAIAAAAAAACAAQAAAADAAAAVVRDAAj+//8AAAEFEAAAABgAAAAEAAAAAAAAAAcAAABzcGVsbGVkAPz7//8w/v//AAABAxAAAAAYAAAABAAAAAAAAAAGAAAAbnVtYmVyAAB6/f//AAACAFz+//8AAAEFEAAAABgAAAAEAAAAAAAAAAYAAABzZWNvbmQAAFD8//+E/v//AAABBRAAAAAYAAAABAAAAAAAAAAHAAAAaW5pdGlhbAB4/P//rP7//wAAAQUQAAAAHAAAAAQAAAAAAAAACAAAAHN1ZmZpeGVkAAAAAKT8///Y/v//AAABBRAAAAAcAAAABAAAAAAAAAAIAAAAcHJlZml4ZWQAAAAA0Pz//wT///8AAAEFEAAAABgAAAAEAAAAAAAAAAYAAABkb3R0ZWQAAPj8//8s////AAABAhAAAAAYAAAABAAAAAAAAAAFAAAAcGxhY2UAAAC8+///AAAAAUAAAABc////AAABBRAAAAAYAAAABAAAAAAAAAAEAAAAcGFydAAAAABQ/f//hP///wAAAQUQAAAAHAAAAAQAAAAAAAAACAAAAG5pY2tuYW1lAAAAAHz9//+w////AAABBRAAAAAYAAAABAAAAAAAAAAFAAAAbG93ZXIAAACk/f//2P///wAAAQUQAAAAGAAAAAQAAAAAAAAABQAAAHVwcGVyAAAAzP3//xAAFAAIAAYABwAMAAAAEAAQAAAAAAABBRAAAAAYAAAABAAAAAAAAAAFAAAAbGFiZWwAAAAE/v//Vv3//wAAAQoUAAAAnAAAAAgAAAAYAAAAAAAAAAoAAAB1cGRhdGVkX2F0AAABAAAABAAAAEz9//9cAAAABAAAAE8AAAB7ImRpYWxlY3QiOiJzcWxpdGUiLCJzcWwiOiJ0aW1lc3RhbXAiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6e319AAcAAABvcGVuZXRsAAAABgAIAAYABgAAAAAAAgAG/v//AAABAhQAAACQAAAACAAAABQAAAAAAAAABgAAAGFtb3VudAAAAQAAAAQAAAD4/f//XAAAAAQAAABNAAAAeyJkaWFsZWN0Ijoic3FsaXRlIiwic3FsIjoiSU5URUdFUiIsInRleHQiOiJwbGFpbiIsImxpbWl0IjpudWxsLCJkZXRhaWxzIjp7fX0AAAAHAAAAb3BlbmV0bADw/f//AAAAAUAAAACu/v//AAABBRQAAACYAAAACAAAABQAAAAAAAAABQAAAGVtYWlsAAAAAQAAAAQAAACg/v//YAAAAAQAAABRAAAAeyJkaWFsZWN0Ijoic3FsaXRlIiwic3FsIjoidmFyY2hhcig0MCkiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6e319AAAABwAAAG9wZW5ldGwABAAEAAQAAABW////AAABBRQAAACYAAAACAAAABQAAAAAAAAABAAAAG5hbWUAAAAAAQAAAAQAAABI////YAAAAAQAAABRAAAAeyJkaWFsZWN0Ijoic3FsaXRlIiwic3FsIjoidmFyY2hhcigyMCkiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6e319AAAABwAAAG9wZW5ldGwABAAGAAQAAAAAABIAGAAIAAYABwAMAAAAEAAUABIAAAAAAAECFAAAAJwAAAAIAAAAEAAAAAAAAAACAAAAaWQAAAEAAAAMAAAACAAMAAQACAAIAAAAXAAAAAQAAABNAAAAeyJkaWFsZWN0Ijoic3FsaXRlIiwic3FsIjoiSU5URUdFUiIsInRleHQiOiJwbGFpbiIsImxpbWl0IjpudWxsLCJkZXRhaWxzIjp7fX0AAAAHAAAAb3BlbmV0bAAIAAwACAAHAAgAAAAAAAABQAAAAA==","27":"//////gIAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAB4AAAAQCAAAUAcAAKQGAAD4BQAARAUAABgFAADcBAAAsAQAAIAEAABUBAAAIAQAAPQDAADEAwAAlAMAAGgDAAA8AwAADAMAAOACAACcAgAAZAIAADACAACEAQAAWAEAACQBAAD0AAAAyAAAAJwAAABwAAAAOAAAAAQAAABc+///AAABAhAAAAAYAAAABAAAAAAAAAAHAAAAZG91YmxlZADs9///AAAAAUAAAACM+///AAABAhAAAAAcAAAABAAAAAAAAAAJAAAAZm9sbG93aW5nAAAAIPj//wAAAAFAAAAAwPv//wAAAQoQAAAAFAAAAAQAAAAAAAAAAwAAAGRheQAG+///AAACAOj7//8AAAEFEAAAABgAAAAEAAAAAAAAAAYAAABwaWNrZWQAANz5//8Q/P//AAABBRAAAAAYAAAABAAAAAAAAAAGAAAAY2hvc2VuAAAE+v//OPz//wAAAQYQAAAAHAAAAAQAAAAAAAAACAAAAGlzX2xhcmdlAAAAADD6//9k/P//AAABAhAAAAAYAAAABAAAAAAAAAAGAAAAc3VtbWVkAAD0+P//AAAAAUAAAACU/P//AAABBRAAAAAYAAAABAAAAAAAAAAGAAAAam9pbmVkAACI+v//2vn//wAAAQIUAAAAkAAAAAgAAAAUAAAAAAAAAAYAAABjb3BpZWQAAAEAAAAEAAAAzPn//1wAAAAEAAAATQAAAHsiZGlhbGVjdCI6InNxbGl0ZSIsInNxbCI6IklOVEVHRVIiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6e319AAAABwAAAG9wZW5ldGwAxPn//wAAAAFAAAAAZP3//wAAAQUQAAAAIAAAAAQAAAAAAAAADwAAAGxldHRlcnNfX3NlY29uZABg+///lP3//wAAAQUQAAAAJAAAAAQAAAAAAAAAEAAAAGxldHRlcnNfX2luaXRpYWwAAAAAlPv//8j9//8AAAEKEAAAACAAAAAEAAAAAAAAAAYAAABtb21lbnQAAAgADAAGAAgACAAAAAAAAgAEAAAAAwAAAFVUQwAI/v//AAABBRAAAAAYAAAABAAAAAAAAAAHAAAAc3BlbGxlZAD8+///MP7//wAAAQMQAAAAGAAAAAQAAAAAAAAABgAAAG51bWJlcgAAev3//wAAAgBc/v//AAABBRAAAAAYAAAABAAAAAAAAAAGAAAAc2Vjb25kAABQ/P//hP7//wAAAQUQAAAAGAAAAAQAAAAAAAAABwAAAGluaXRpYWwAePz//6z+//8AAAEFEAAAABwAAAAEAAAAAAAAAAgAAABzdWZmaXhlZAAAAACk/P//2P7//wAAAQUQAAAAHAAAAAQAAAAAAAAACAAAAHByZWZpeGVkAAAAAND8//8E////AAABBRAAAAAYAAAABAAAAAAAAAAGAAAAZG90dGVkAAD4/P//LP///wAAAQIQAAAAGAAAAAQAAAAAAAAABQAAAHBsYWNlAAAAvPv//wAAAAFAAAAAXP///wAAAQUQAAAAGAAAAAQAAAAAAAAABAAAAHBhcnQAAAAAUP3//4T///8AAAEFEAAAABwAAAAEAAAAAAAAAAgAAABuaWNrbmFtZQAAAAB8/f//sP///wAAAQUQAAAAGAAAAAQAAAAAAAAABQAAAGxvd2VyAAAApP3//9j///8AAAEFEAAAABgAAAAEAAAAAAAAAAUAAAB1cHBlcgAAAMz9//8QABQACAAGAAcADAAAABAAEAAAAAAAAQUQAAAAGAAAAAQAAAAAAAAABQAAAGxhYmVsAAAABP7//1b9//8AAAEKFAAAAJwAAAAIAAAAGAAAAAAAAAAKAAAAdXBkYXRlZF9hdAAAAQAAAAQAAABM/f//XAAAAAQAAABPAAAAeyJkaWFsZWN0Ijoic3FsaXRlIiwic3FsIjoidGltZXN0YW1wIiwidGV4dCI6InBsYWluIiwibGltaXQiOm51bGwsImRldGFpbHMiOnt9fQAHAAAAb3BlbmV0bAAAAAYACAAGAAYAAAAAAAIABv7//wAAAQIUAAAAkAAAAAgAAAAUAAAAAAAAAAYAAABhbW91bnQAAAEAAAAEAAAA+P3//1wAAAAEAAAATQAAAHsiZGlhbGVjdCI6InNxbGl0ZSIsInNxbCI6IklOVEVHRVIiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6e319AAAABwAAAG9wZW5ldGwA8P3//wAAAAFAAAAArv7//wAAAQUUAAAAmAAAAAgAAAAUAAAAAAAAAAUAAABlbWFpbAAAAAEAAAAEAAAAoP7//2AAAAAEAAAAUQAAAHsiZGlhbGVjdCI6InNxbGl0ZSIsInNxbCI6InZhcmNoYXIoNDApIiwidGV4dCI6InBsYWluIiwibGltaXQiOm51bGwsImRldGFpbHMiOnt9fQAAAAcAAABvcGVuZXRsAAQABAAEAAAAVv///wAAAQUUAAAAmAAAAAgAAAAUAAAAAAAAAAQAAABuYW1lAAAAAAEAAAAEAAAASP///2AAAAAEAAAAUQAAAHsiZGlhbGVjdCI6InNxbGl0ZSIsInNxbCI6InZhcmNoYXIoMjApIiwidGV4dCI6InBsYWluIiwibGltaXQiOm51bGwsImRldGFpbHMiOnt9fQAAAAcAAABvcGVuZXRsAAQABgAEAAAAAAASABgACAAGAAcADAAAABAAFAASAAAAAAABAhQAAACcAAAACAAAABAAAAAAAAAAAgAAAGlkAAABAAAADAAAAAgADAAEAAgACAAAAFwAAAAEAAAATQAAAHsiZGlhbGVjdCI6InNxbGl0ZSIsInNxbCI6IklOVEVHRVIiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6e319AAAABwAAAG9wZW5ldGwACAAMAAgABwAIAAAAAAAAAUAAAAAAAAAA","28":"/////5gIAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAABwAAACwBwAA8AYAAEQGAACYBQAA5AQAALgEAAB8BAAAUAQAACAEAAD0AwAAyAMAAJgDAABoAwAAPAMAABADAADgAgAAnAIAAGQCAAAwAgAAhAEAAFgBAAAkAQAA9AAAAMgAAACcAAAAcAAAADgAAAAEAAAAtPv//wAAAQIQAAAAGAAAAAQAAAAAAAAABwAAAGRvdWJsZWQARPj//wAAAAFAAAAA5Pv//wAAAQIQAAAAHAAAAAQAAAAAAAAACQAAAGZvbGxvd2luZwAAAHj4//8AAAABQAAAABj8//8AAAEKEAAAABQAAAAEAAAAAAAAAAMAAABkYXkAXvv//wAAAgBA/P//AAABBRAAAAAYAAAABAAAAAAAAAAGAAAAcGlja2VkAAA0+v//aPz//wAAAQUQAAAAGAAAAAQAAAAAAAAABgAAAGNob3NlbgAAXPr//5D8//8AAAEGEAAAABwAAAAEAAAAAAAAAAgAAABpc19sYXJnZQAAAACI+v//vPz//wAAAQIQAAAAGAAAAAQAAAAAAAAABgAAAHN1bW1lZAAATPn//wAAAAFAAAAA7Pz//wAAAQUQAAAAGAAAAAQAAAAAAAAABgAAAGpvaW5lZAAA4Pr//zL6//8AAAECFAAAAJAAAAAIAAAAFAAAAAAAAAAGAAAAY29waWVkAAABAAAABAAAACT6//9cAAAABAAAAE0AAAB7ImRpYWxlY3QiOiJzcWxpdGUiLCJzcWwiOiJJTlRFR0VSIiwidGV4dCI6InBsYWluIiwibGltaXQiOm51bGwsImRldGFpbHMiOnt9fQAAAAcAAABvcGVuZXRsABz6//8AAAABQAAAALz9//8AAAEFEAAAACAAAAAEAAAAAAAAAA8AAABsZXR0ZXJzX19zZWNvbmQAuPv//+z9//8AAAEFEAAAACQAAAAEAAAAAAAAABAAAABsZXR0ZXJzX19pbml0aWFsAAAAAOz7//8g/v//AAABChAAAAAgAAAABAAAAAAAAAAGAAAAbW9tZW50AAAIAAwABgAIAAgAAAAAAAIABAAAAAMAAABVVEMAYP7//wAAAQMQAAAAGAAAAAQAAAAAAAAABgAAAG51bWJlcgAAqv3//wAAAgCM/v//AAABBRAAAAAYAAAABAAAAAAAAAAGAAAAc2Vjb25kAACA/P//tP7//wAAAQUQAAAAGAAAAAQAAAAAAAAABwAAAGluaXRpYWwAqPz//9z+//8AAAEFEAAAABwAAAAEAAAAAAAAAAgAAABzdWZmaXhlZAAAAADU/P//CP///wAAAQUQAAAAHAAAAAQAAAAAAAAACAAAAHByZWZpeGVkAAAAAAD9//80////AAABBRAAAAAYAAAABAAAAAAAAAAGAAAAZG90dGVkAAAo/f//XP///wAAAQUQAAAAGAAAAAQAAAAAAAAABAAAAHBhcnQAAAAAUP3//4T///8AAAEFEAAAABwAAAAEAAAAAAAAAAgAAABuaWNrbmFtZQAAAAB8/f//sP///wAAAQUQAAAAGAAAAAQAAAAAAAAABQAAAGxvd2VyAAAApP3//9j///8AAAEFEAAAABgAAAAEAAAAAAAAAAUAAAB1cHBlcgAAAMz9//8QABQACAAGAAcADAAAABAAEAAAAAAAAQUQAAAAGAAAAAQAAAAAAAAABQAAAGxhYmVsAAAABP7//1b9//8AAAEKFAAAAJwAAAAIAAAAGAAAAAAAAAAKAAAAdXBkYXRlZF9hdAAAAQAAAAQAAABM/f//XAAAAAQAAABPAAAAeyJkaWFsZWN0Ijoic3FsaXRlIiwic3FsIjoidGltZXN0YW1wIiwidGV4dCI6InBsYWluIiwibGltaXQiOm51bGwsImRldGFpbHMiOnt9fQAHAAAAb3BlbmV0bAAAAAYACAAGAAYAAAAAAAIABv7//wAAAQIUAAAAkAAAAAgAAAAUAAAAAAAAAAYAAABhbW91bnQAAAEAAAAEAAAA+P3//1wAAAAEAAAATQAAAHsiZGlhbGVjdCI6InNxbGl0ZSIsInNxbCI6IklOVEVHRVIiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6e319AAAABwAAAG9wZW5ldGwA8P3//wAAAAFAAAAArv7//wAAAQUUAAAAmAAAAAgAAAAUAAAAAAAAAAUAAABlbWFpbAAAAAEAAAAEAAAAoP7//2AAAAAEAAAAUQAAAHsiZGlhbGVjdCI6InNxbGl0ZSIsInNxbCI6InZhcmNoYXIoNDApIiwidGV4dCI6InBsYWluIiwibGltaXQiOm51bGwsImRldGFpbHMiOnt9fQAAAAcAAABvcGVuZXRsAAQABAAEAAAAVv///wAAAQUUAAAAmAAAAAgAAAAUAAAAAAAAAAQAAABuYW1lAAAAAAEAAAAEAAAASP///2AAAAAEAAAAUQAAAHsiZGlhbGVjdCI6InNxbGl0ZSIsInNxbCI6InZhcmNoYXIoMjApIiwidGV4dCI6InBsYWluIiwibGltaXQiOm51bGwsImRldGFpbHMiOnt9fQAAAAcAAABvcGVuZXRsAAQABgAEAAAAAAASABgACAAGAAcADAAAABAAFAASAAAAAAABAhQAAACcAAAACAAAABAAAAAAAAAAAgAAAGlkAAABAAAADAAAAAgADAAEAAgACAAAAFwAAAAEAAAATQAAAHsiZGlhbGVjdCI6InNxbGl0ZSIsInNxbCI6IklOVEVHRVIiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6e319AAAABwAAAG9wZW5ldGwACAAMAAgABwAIAAAAAAAAAUAAAAAAAAAA","33":"/////2ADAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAgAAAB4AgAAuAEAAIgBAABIAQAAGAEAAOwAAAC4AAAABAAAALr9//8AAAEKFAAAAJwAAAAIAAAAGAAAAAAAAAAKAAAAdXBkYXRlZF9hdAAAAQAAAAQAAACw/f//XAAAAAQAAABPAAAAeyJkaWFsZWN0Ijoic3FsaXRlIiwic3FsIjoidGltZXN0YW1wIiwidGV4dCI6InBsYWluIiwibGltaXQiOm51bGwsImRldGFpbHMiOnt9fQAHAAAAb3BlbmV0bAAAAAYACAAGAAYAAAAAAAIAUP///wAAAQIQAAAAGAAAAAQAAAAAAAAABwAAAGRvdWJsZWQA3P3//wAAAAFAAAAAgP///wAAAQUQAAAAGAAAAAQAAAAAAAAABgAAAGRvdHRlZAAAcP///6j///8AAAEFEAAAABwAAAAEAAAAAAAAAAgAAABuaWNrbmFtZQAAAACc////1P///wAAAQUQAAAAHAAAAAQAAAAAAAAACAAAAHByZWZpeGVkAAAAAMj///8QABQACAAGAAcADAAAABAAEAAAAAAAAQUQAAAAHAAAAAQAAAAAAAAABQAAAGVtYWlsAAAABAAEAAQAAABW////AAABBRQAAACYAAAACAAAABQAAAAAAAAABAAAAG5hbWUAAAAAAQAAAAQAAABI////YAAAAAQAAABRAAAAeyJkaWFsZWN0Ijoic3FsaXRlIiwic3FsIjoidmFyY2hhcigyMCkiLCJ0ZXh0IjoicGxhaW4iLCJsaW1pdCI6bnVsbCwiZGV0YWlscyI6e319AAAABwAAAG9wZW5ldGwABAAGAAQAAAAAABIAGAAIAAYABwAMAAAAEAAUABIAAAAAAAECFAAAAJwAAAAIAAAAEAAAAAAAAAACAAAAaWQAAAEAAAAMAAAACAAMAAQACAAIAAAAXAAAAAQAAABNAAAAeyJkaWFsZWN0Ijoic3FsaXRlIiwic3FsIjoiSU5URUdFUiIsInRleHQiOiJwbGFpbiIsImxpbWl0IjpudWxsLCJkZXRhaWxzIjp7fX0AAAAHAAAAb3BlbmV0bAAIAAwACAAHAAgAAAAAAAABQAAAAAAAAAA="}}');
      CREATE TABLE "t" ("id" BIGINT NOT NULL, "name" TEXT, "email" TEXT, "prefixed" TEXT, "nickname" TEXT, "dotted" TEXT, "doubled" BIGINT, "updated_at" TIMESTAMP, PRIMARY KEY ("id"));
      INSERT INTO "t" VALUES(1,'ada','e2f9f426b012761a97b0fb35c0e2f03c682d5c725d573108aad4131338ea624f','enc1:atc1CizIEbG2GQrJwPs7s5mH7m61MLooBMavB14C_8Y','Donna','0741fd746618e02de2cd8162ee58c384b17f0a18f02bcfb672ea4b151f85c802',20,'2026-01-01 12:00:00');
      INSERT INTO "t" VALUES(2,'bo','48793758d6a6b8a9b5fe3d79a487278fb832f343029d5e63983a172e61189972','enc1:Fqco5YU2JM_7_yYeqDTeEJwsWrVbXhLSJxeM8CF2HqY','Natasha','d19cede0af62165e16ba63afcb5496c0444951882304c9bacb78aec900adeca0',40,'2026-01-02 12:00:00');
      INSERT INTO "t" VALUES(3,'cy','d866d0af818157157b08d8ef2fb609581a9aa1e49db55f12992fd5ee3d711f9e','enc1:hwjdRynb5zv2TS5hfDSp8N6omNp4IJurd3BdZON0jC0','Yvette','0786d2acdb10dfdb29ef87394f31f11f9b82a175440dffc27a272bc5a8cab087',-60,'2026-01-03 12:00:00');
      INSERT INTO "t" VALUES(4,'di','32c77b14e1208afcbfc55ba9ec05c53003ade9c56541dce0216abd90b6a4cf2d','enc1:JDu2Ersg5LBXzjL-z31ifhb4o5FMUy8RngvMUMwnXBw','Lacey','41072a1762ab41a254c48e1853c9e60da174e3185562ac4cb8002d2c62404cd9',80,'2026-01-04 12:00:00');
      INSERT INTO "t" VALUES(5,'ed','3add87a5b904d7f61c45add55d11f5140669c812092530a0be29ee6c998436aa','enc1:VrL05KCc7SfI8aMTIl1PzdkQVtnAvOTn8RfLo2l1yKY','Xavier','f1d5669491fb687c7c835e1ca9c71dbf702ed266e6f264933c15477b8e7265b3',-100,'2026-01-05 12:00:00');
      CREATE INDEX _openetl_mark_baf7cff1684f ON "t" (0 + 0) WHERE 0;
      COMMIT;
  duckdb: {}
server: null
