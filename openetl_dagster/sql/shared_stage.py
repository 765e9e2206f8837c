"""Further connections that fill one stage side by side."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from openetl_dagster.core.query import RawRows
from openetl_dagster.runtime.threads import map_ahead
from openetl_dagster.sql.writer import SqlWriter


class SharedStage:
    def __init__(self, main: SqlWriter, stage: str, schema: pa.Schema) -> None:
        self._main, self._stage, self._schema = main, stage, schema
        self._sessions: list[SqlWriter] = []
        self._counts: list[int] = []

    @property
    def rows(self) -> int:
        return sum(self._counts)

    def writer(self, session: SqlWriter) -> Callable[[RawRows], None]:
        self._sessions.append(session)
        return lambda rows: self._counts.append(session.insert_raw(self._stage, self._schema, rows))

    @contextmanager
    def transactions(self) -> Iterator[None]:
        self._main.commit_and_go_on()
        for session in self._sessions:
            session.defer("BEGIN")
        yield
        # If the main connection is lost, so is the table's lock, and the stage may be a later run's by now.
        self._main.execute("SELECT 1")
        list(map_ahead(lambda session: session.execute("COMMIT"), self._sessions, len(self._sessions)))
