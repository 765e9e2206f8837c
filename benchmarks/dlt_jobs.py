"""dlt's side of each workload, at the fastest settings that we know. It runs in dlt's own environment.

Arguments: the job, the source's URL or file, and the target's URL, file or folder.
"""

import os
import sys
from pathlib import Path

import dlt
from dlt.sources.filesystem import filesystem, read_csv_duckdb
from dlt.sources.sql_database import sql_table

job, source, target = sys.argv[1:]
os.environ["LOAD__DELETE_COMPLETED_JOBS"] = "true"

if job == "csv":
    files = filesystem(str(Path(source).parent), Path(source).name)
    rows = (files | read_csv_duckdb(chunk_size=100_000, use_pyarrow=True)).with_name("orders")
else:
    rows = sql_table(source, "changes" if job == "merge" else "orders", backend="connectorx", chunk_size=100_000)
    rows.apply_hints(table_name="orders")
if job == "merge":
    rows.apply_hints(primary_key="id", write_disposition={"disposition": "merge", "strategy": "upsert"})

places = {"parquet": dlt.destinations.filesystem, "duckdb": dlt.destinations.duckdb}
destination = places.get(job, dlt.destinations.postgres)(target)
pipeline = dlt.pipeline("bench", pipelines_dir="dlt-work", destination=destination, dataset_name="dlt")
pipeline.run(rows, loader_file_format="parquet")
if job == "copy":
    # dlt itself builds no key.
    with pipeline.sql_client() as client:
        client.execute_sql("ALTER TABLE dlt.orders ADD PRIMARY KEY (id)")
