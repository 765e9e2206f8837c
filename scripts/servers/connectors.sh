need_python airbyte-source-faker==7.2.1
need_python tap-jsonl==0.3.1
