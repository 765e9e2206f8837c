"""What the workloads share: a source with the orders table, a target, and a project folder."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks.data import checksum
from tests.support.servers import Database

OPENETL = str(Path(sys.executable).with_name("openetl"))
SOURCE = {"adapter_id": "postgresql", "credential_id": "source", "config": {"table": "orders"}}
TARGET = {"adapter_id": "postgresql", "credential_id": "target"}
DLT_PACKAGES = [
    "dlt[duckdb,parquet,postgres,sql_database,filesystem]>=1.31,<2",
    *("adbc-driver-postgresql", "connectorx", "numpy", "pandas", "psycopg[binary]", "pymysql"),
]


@dataclass
class Bench:
    source: Database
    target: Database
    folder: Path
    rows: int
    rounds: int

    def command(self, name: str, **pipeline: object) -> list[str]:
        """`openetl run` for a pipeline from the source's orders to the target, unless `pipeline` says otherwise."""
        vault = {"source": self.source.credential, "target": self.target.credential}
        (self.folder / "vault.json").write_text(json.dumps(vault))
        config = self.folder / f"{name}.json"
        config.write_text(json.dumps({"id": "bench", "source": SOURCE, "target": TARGET, **pipeline}))
        return [OPENETL, "run", "--config", str(config)]

    @cached_property
    def dlt(self) -> str:
        """A Python with dlt, in an environment of its own, so that it gets the versions that it asks for."""
        venv = Path(sys.prefix, "dlt")
        uv, python = [sys.executable, "-m", "uv", "--quiet"], str(venv / "bin/python")
        subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, str(venv)], check=True)
        subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", python, *DLT_PACKAGES], check=True)
        os.environ.update(RUNTIME__DLTHUB_TELEMETRY="false", DLT_DATA_DIR=str(self.folder / "dlt-data"))
        return python

    def shell(self, line: str) -> None:
        subprocess.run(["sh", "-c", line], check=True)

    def clear_target(self) -> None:
        self.target.sql("DROP TABLE IF EXISTS orders")
        self.target.sql("CHECKPOINT")

    def verify_copy(self) -> None:
        assert checksum(self.target) == checksum(self.source), "the target differs from the source"
        assert self.target.sql("SELECT 1 FROM pg_constraint WHERE conrelid = 'orders'::regclass AND contype = 'p'")
