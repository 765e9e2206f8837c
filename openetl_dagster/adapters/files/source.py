"""Reads a file, a folder or a glob as one table."""

import hashlib
import os
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.fs import LocalFileSystem

from openetl_dagster.adapters.files.config import FileConfig
from openetl_dagster.adapters.files.readers import estimate_rows, plan_files
from openetl_dagster.adapters.files.readers.base import File
from openetl_dagster.adapters.files.readers.listing import Selection
from openetl_dagster.adapters.files.readers.table import FileTable
from openetl_dagster.core.source import ORIGIN, Batches, Changes, Query, Shape, Source
from openetl_dagster.core.types import family


class FileSource(Source[FileConfig]):
    _table: FileTable | None = None
    _with_origin = False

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
            plans = plan_files(self.files, self.config, skips_bad_rows=self.refuse is not None)
            self._table = FileTable(plans, self.config)
            if warning := next((f"{plan.file.name}: {plan.warning}" for plan in plans if plan.warning), None):
                self.warn(warning)
        return self._table

    def check(self) -> None:
        self.find("")

    def list_tables(self) -> list[str]:
        return self.config.source_tables(self.connection.endpoint)

    def find(self, table: str) -> None:
        _ = self.files

    def describe(self, table: str) -> Shape:
        shape = self.table.shape
        return Shape(shape.schema.append(pa.field(ORIGIN, pa.string()))) if self._with_origin else shape

    def keep_text(self, columns: Collection[str]) -> None:
        self.config, self._table = self.config.keeping_text(columns), None

    def read(self, query: Query) -> Batches:
        own = [name for name in query.fields if not (self._with_origin and name == ORIGIN)]
        if len(own) == len(query.fields):
            yield from self.table.read(own, query.batch_size, refuse=self.refuse)
            return
        for file in self.files:
            for batch in self.table.read(own, query.batch_size, only=[file], refuse=self.refuse):
                yield batch.append_column(ORIGIN, pa.repeat(file.name, batch.num_rows)).select(list(query.fields))

    def narrow(self, position: Any, *, with_origin: bool) -> Changes:
        """A file counts as new by its name, size and time of change, however old that time is."""
        known = position or {"files": {}, "text": []}
        present = {file.name: file.version for file in self.files}
        changed = [known["files"].get(file.name, file.version) != file.version for file in self.files]
        # Of two rows with one key the later file's wins, so what follows a changed file is read again too.
        again = changed.index(True) if any(changed) and (self.later_rows_win or not with_origin) else len(changed)
        self.files = [f for n, f in enumerate(self.files) if n >= again or known["files"].get(f.name) != f.version]
        # An empty file adds nothing to those that were loaded, unless it was one of them.
        if position and all(not f.size and known["files"].get(f.name, "0:").startswith("0:") for f in self.files):
            self.files = []
        self._with_origin, texts = with_origin, set(known["text"])
        # A column that was text stays text, or a later file's 1.50 could arrive as 1.5.
        self.keep_text(texts)
        if self.files:
            # Values that bring their own type are not guessed, and so have to be converted.
            if retyped := [f.name for f in self.table.shape.schema if f.name in texts and family(f.type) != "text"]:
                self.config = self.config.model_copy(
                    update={"types": dict.fromkeys(retyped, "text") | self.config.types}
                )
                self._table = None
            texts |= {field.name for field in self.table.shape.schema if family(field.type) == "text"}
        return Changes([file.name for file in self.files], {"files": known["files"] | present, "text": sorted(texts)})

    def version(self, table: str) -> str:
        return hashlib.sha256(repr([(file.name, file.version) for file in self.files]).encode()).hexdigest()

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
