"""Runs a floor's tasks at once, and notes their time without Python's start-up. It runs in dlt's environment."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb

job = json.loads(Path(sys.argv[1]).read_text())
if any("connectorx" in task for task in job["tasks"]):
    import connectorx
    import pyarrow.dataset  # noqa: F401


def perform(task):
    if "shell" in task:
        subprocess.run(["bash", "-o", "pipefail", "-c", task["shell"]], check=True)
        return
    with database.cursor() as cursor:
        if "connectorx" in task:
            cursor.register("fetched", connectorx.read_sql(*task["connectorx"], return_type="arrow"))
        if "before" in task:
            cursor.execute(task["before"])
        if "pipe" in task:
            with subprocess.Popen(task["pipe"], shell=True, stdout=subprocess.PIPE) as reader:
                cursor.execute(task["sql"].replace("PIPE", f"/dev/fd/{reader.stdout.fileno()}"))
        else:
            cursor.execute(task["sql"])


with duckdb.connect(job["database"], config={"autoinstall_known_extensions": False}) as database:
    started = time.monotonic()
    with ThreadPoolExecutor(len(job["tasks"])) as pool:
        list(pool.map(perform, job["tasks"]))
Path(sys.argv[1]).with_name("seconds").write_text(str(time.monotonic() - started))
