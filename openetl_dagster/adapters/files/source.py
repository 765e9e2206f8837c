"""Reads a file, a folder or a glob as one table."""

import os
from functools import cached_property
from pathlib import Path

from pyarrow.fs import LocalFileSystem

from openetl_dagster.adapters.files.config import FileConfig
from openetl_dagster.adapters.files.readers import estimate_rows, plan_files
from openetl_dagster.adapters.files.readers.base import File
from openetl_dagster.adapters.files.readers.listing import Selection
from openetl_dagster.adapters.files.readers.table import FileTable
from openetl_dagster.core.source import Batches, Query, Shape, Source


class FileSource(Source[FileConfig]):
    _table: FileTable | None = None

    @cached_property
    def selection(self) -> Selection:
        pattern = Path(os.path.expanduser(self.config.path)).as_posix()  # noqa: PTH111 - Path's refuses "~$a.csv"
        directory = self.connection.directory.absolute().as_posix()
        return Selection(LocalFileSystem(), directory, pattern, self.config.format, _resolved)

    @cached_property
    def files(self) -> list[File]:
        """Listed once, so that a file that appears during the run is left for the next."""
        return self.selection.files()

    @property
    def table(self) -> FileTable:
        if self._table is None:
            self._table = FileTable(plan_files(self.files, self.config), self.config)
        return self._table

    def list_tables(self) -> list[str]:
        return self.config.source_tables(self.connection.endpoint)

    def describe(self, table: str) -> Shape:
        return self.table.shape

    def read(self, query: Query) -> Batches:
        return self.table.read(query.fields, query.batch_size)

    def estimate_rows(self, query: Query) -> int | None:
        counted = {plan.file.path: plan.rows for plan in self._table.plans} if self._table else {}
        total = 0
        for file in self.files:
            if (rows := counted.get(file.path)) is None and (rows := estimate_rows(file)) is None:
                return None
            total += rows
        return total

    def holds(self, table: str, identity: str) -> bool:
        return self.selection.holds(Path(identity).as_posix())


def _resolved(path: str) -> str:
    return Path(os.path.realpath(path)).as_posix()
