shown:
  staged: 60
folder:
  files:
    .openetl/checkpoints/p-71898ccbe3df50b3.json: '{"version":1,"fingerprint":"87d58f64955a68b4d861561d","parts":{"1627049589":{"id":"0","stamp":"f118f78ae9e6633d3c77d881c61b5488f1122702f4a4e3130cd81e4b46427129","extracted":20,"staged":20},"1653094250":{"id":"1","stamp":"f118f78ae9e6633d3c77d881c61b5488f1122702f4a4e3130cd81e4b46427129","extracted":20,"staged":20},"1058852924":{"id":"2","stamp":"f118f78ae9e6633d3c77d881c61b5488f1122702f4a4e3130cd81e4b46427129","extracted":20,"staged":20}}}'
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
         "id": "p",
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
          "adapter_id": "postgresql",
          "credential_id": "server",
          "config": {
           "table": "t"
          }
         },
         "checkpoint": {
          "every": 20,
          "storage": "file"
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
  sqlite: {}
  duckdb: {}
server: |
  SELECT pg_catalog.set_config('search_path', '', false);
  CREATE TABLE public._openetl_checkpoints (
      table_name character varying NOT NULL,
      pipeline character varying NOT NULL,
      checkpoint character varying NOT NULL
  );
  CREATE TABLE public._openetl_parts_c89f0dcc9e8f7516 (
      id bigint,
      name text,
      _openetl_part integer DEFAULT 1058852924
  )
  WITH (autovacuum_enabled='false');
  CREATE TABLE public._openetl_state (
      table_name character varying NOT NULL,
      pipeline character varying NOT NULL,
      incarnation regclass NOT NULL,
      state character varying NOT NULL
  );
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (1, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (2, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (3, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (4, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (5, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (6, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (7, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (8, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (9, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (10, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (11, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (12, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (13, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (14, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (15, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (16, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (17, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (18, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (19, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (20, 'NEW', 1627049589);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (21, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (22, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (23, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (24, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (25, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (26, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (27, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (28, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (29, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (30, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (31, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (32, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (33, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (34, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (35, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (36, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (37, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (38, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (39, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (40, 'NEW', 1653094250);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (41, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (42, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (43, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (44, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (45, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (46, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (47, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (48, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (49, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (50, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (51, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (52, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (53, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (54, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (55, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (56, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (57, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (58, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (59, 'NEW', 1058852924);
  INSERT INTO public._openetl_parts_c89f0dcc9e8f7516 VALUES (60, 'NEW', 1058852924);
  ALTER TABLE ONLY public._openetl_checkpoints
      ADD CONSTRAINT _openetl_checkpoints_pkey PRIMARY KEY (table_name, pipeline);
  ALTER TABLE ONLY public._openetl_state
      ADD CONSTRAINT _openetl_state_pkey PRIMARY KEY (table_name, pipeline);
