"""Dagster's SQLite event log, in the same files, kept open."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import sqlalchemy
from dagster._core.storage.event_log.sqlite.sqlite_event_log import INDEX_SHARD_NAME, SqliteEventLogStorage


class KeptOpenEventLog(SqliteEventLogStorage):
    """Dagster's own opens the file and compiles each statement anew for every event. That outweighs a small sync."""

    def __init__(self, base_dir: str, inst_data: Any = None) -> None:
        self._engines: dict[str, sqlalchemy.Engine] = {}
        self._turn = threading.RLock()
        super().__init__(base_dir, inst_data)

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Any) -> Self:
        return cls(inst_data=inst_data, **config_value)

    @contextmanager
    def run_connection(self, run_id: str | None = None) -> Iterator[sqlalchemy.Connection]:
        assert run_id is not None
        with self._turn:
            if run_id not in self._engines:
                # This makes the file's tables.
                with super().run_connection(run_id):
                    engine = sqlalchemy.create_engine(self.conn_string_for_shard(run_id), connect_args={"timeout": 60})
                sqlalchemy.event.listen(engine, "connect", lambda file, _: file.execute("PRAGMA synchronous = NORMAL"))
                self._engines[run_id] = engine
            with self._engines[run_id].begin() as connection:
                yield connection

    def index_connection(self) -> AbstractContextManager[sqlalchemy.Connection]:
        return self.run_connection(INDEX_SHARD_NAME)

    def dispose(self) -> None:
        super().dispose()
        while self._engines:
            self._engines.popitem()[1].dispose()
