"""The table that a history changes. It is in SQLite, which needs no server and opens fastest."""

import sqlite3
import uuid
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from openetl_dagster.testing.merge.model import Row
from openetl_dagster.testing.rig import Connector

COLUMNS = "seen TIMESTAMP, day TIMESTAMP, name TEXT, size BIGINT, gone NUMERIC(2,1)"


class SourceTable:
    """A subclass can put the table into another database."""

    def __init__(self, folder: Path) -> None:
        self.name = f"source_{uuid.uuid4().hex[:10]}"
        self._file = folder / f"{self.name}.db"

    @property
    def connector(self) -> Connector:
        return {"adapter_id": "sqlite", "config": {"path": self._file.name, "table": self.name}}

    @property
    def vault(self) -> Mapping[str, Any]:
        return {}

    def create(self, *, primary_key: bool) -> None:
        self.execute(f"CREATE TABLE {self.name} (id BIGINT{' PRIMARY KEY' * primary_key}, {COLUMNS})")

    def rows(self) -> list[Row]:
        """Those that are committed."""
        return self.execute(f"SELECT * FROM {self.name}")

    def execute(self, statement: str) -> list[Row]:
        with closing(sqlite3.connect(self._file, isolation_level=None)) as connection:
            connection.row_factory = sqlite3.Row
            connection.execute("PRAGMA synchronous = OFF")
            return [dict(row) for row in connection.execute(statement)]

    def widen_to_text(self, column: str) -> None:
        """In SQLite the values decide a column's type, so there is nothing to do."""

    def execute_late(self, statement: str) -> None:
        """Leaves its transaction open. Only a history with `late_commits` asks for that."""
        raise NotImplementedError

    def commit_late(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self._file.unlink(missing_ok=True)
