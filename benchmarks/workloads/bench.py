"""What the workloads share: a source with the orders table, a target, and a project folder."""

import json
import subprocess
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from benchmarks.measure import OPENETL
from benchmarks.routes.data import ORDERS_AT_FULL_SCALE, Data
from benchmarks.routes.databases import fill_postgresql, postgresql_checksum
from benchmarks.routes.servers import Servers
from tests.support.servers import Database

SOURCE = {"adapter_id": "postgresql", "credential_id": "source", "config": {"table": "orders"}}
TARGET = {"adapter_id": "postgresql", "credential_id": "target"}


class Bench(ExitStack):
    def __init__(self, servers: Servers, folder: Path, scale: float, rounds: int) -> None:
        super().__init__()
        folder.mkdir()
        self.servers, self.folder, self.scale, self.rounds = servers, folder, scale, rounds
        self.rows = round(ORDERS_AT_FULL_SCALE * scale)
        self.source, self.target = self.enter_context(servers.postgresql.temporary_databases(2))

    @cached_property
    def _orders(self) -> Data:
        return self.enter_context(closing(Data("orders", self.rows / ORDERS_AT_FULL_SCALE, self.folder / "orders")))

    def make_orders(self) -> None:
        fill_postgresql(self.source, self._orders)

    def command(self, name: str, **pipeline: object) -> list[str]:
        """`openetl run` for a pipeline from the source's orders to the target, unless `pipeline` says otherwise."""
        vault = {"source": self.source.credential, "target": self.target.credential}
        (self.folder / "vault.json").write_text(json.dumps(vault))
        config = self.folder / f"{name}.json"
        config.write_text(json.dumps({"id": "bench", "source": SOURCE, "target": TARGET, **pipeline}))
        return [OPENETL, "run", "--config", str(config)]

    def shell(self, line: str) -> None:
        subprocess.run(["sh", "-c", line], check=True)

    def clear_target(self) -> None:
        self.target.sql("DROP TABLE IF EXISTS orders")
        self.target.sql("CHECKPOINT")

    def checksum(self, database: Database, where: str = "TRUE") -> tuple[int, int]:
        return postgresql_checksum(database, self._orders.tables[0], where)

    def verify_copy(self) -> None:
        assert self.checksum(self.target) == self.checksum(self.source), "the target differs from the source"
        assert self.target.sql("SELECT 1 FROM pg_constraint WHERE conrelid = 'orders'::regclass AND contype = 'p'")
