"""A target that hands rows to a function, or prints them. It keeps nothing."""

import sys
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import pyarrow as pa

from openetl_dagster.adapters.python import LoggerConfig
from openetl_dagster.core.source import Source
from openetl_dagster.core.state import TableState
from openetl_dagster.core.target import Load, Outcome, Stage, TableStatus, Target
from openetl_dagster.runtime.disk.spool import Spool
from openetl_dagster.runtime.user_code.functions import UserCode, form_of, present
from openetl_dagster.types.errors import invalid_config
from openetl_dagster.types.text import to_json


class LoggerTarget(Target[LoggerConfig]):
    def identity(self, table: str) -> str:
        return "logger"

    def status(self, table: str) -> TableStatus:
        return TableStatus(exists=False)

    def begin(self, load: Load) -> Stage:
        function = self.config.function
        code = UserCode(function, self.connection.directory, discreet=False) if function else None
        return _Held(load, self.resources.enter_context(closing(Spool())), code)

    def save_states(self, table: str, states: dict[str, TableState]) -> None:
        pass

    def checkpoint(self, table: str, pipeline: str) -> None:
        return None

    def discard_stage(self, table: str, pipeline: str) -> None:
        pass

    def rejects(self, table: str, pipeline: str) -> dict[str, str]:
        return {}

    def repeated_keys(self, table: str, keys: list[str]) -> int:
        return 0

    def reader(self) -> Source[Any]:
        raise invalid_config("The logger keeps no rows to read back.")


class _Held(Stage):
    """Rows wait on disk, so that a run that fails has shown none."""

    def __init__(self, load: Load, spool: Spool, code: UserCode | None) -> None:
        self._load, self._spool, self._code = load, spool, code

    def write(self, batches: Iterable[pa.RecordBatch]) -> None:
        for batch in batches:
            self._spool.add(batch)

    def publish(self, state: TableState) -> Outcome:
        for batch in self._spool.batches():
            if self._code:
                self._code(present(batch, form_of(self._code, "rows")))
            else:
                print(*to_json(batch.to_struct_array()).to_pylist(), sep="\n", file=sys.stderr)
        return Outcome(self._spool.rows, 0, None, self._load.schema)
