"""Files as a target. Rows are spooled beside the file, which is then written afresh and renamed into place."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain

import pyarrow as pa

from openetl_dagster.adapters.files import writers
from openetl_dagster.adapters.files.config import FileConfig
from openetl_dagster.adapters.files.manifest import Manifest, WrittenFile, encode_schema, signature
from openetl_dagster.adapters.files.table import FileTable, WrittenFiles, conform, translated
from openetl_dagster.core.casting import cast_batch
from openetl_dagster.core.errors import invalid_config
from openetl_dagster.core.evolution import ColumnPlan, plan_columns
from openetl_dagster.core.state import TableState
from openetl_dagster.core.target import Load, Outcome, Staging, TableStatus, Target
from openetl_dagster.core.types import select_fields


class FileTarget(Target[FileConfig]):
    def identity(self, table: str) -> str:
        return str(self.config.target_path(self.connection.directory, table))

    def status(self, table: str) -> TableStatus:
        files = FileTable(self.connection, table)
        return TableStatus(files.exists, files.manifest.states if files.is_ours else {})

    def begin(self, load: Load) -> "FileStaging":
        return FileStaging(FileTable(self.connection, load.table), load, self.resources)

    def reader(self) -> WrittenFiles:
        return WrittenFiles(self.connection)


class FileStaging(Staging):
    def __init__(self, table: FileTable, load: Load, resources: ExitStack) -> None:
        self.table, self.resources = table, resources
        self.keeps_rows = table.exists and load.mode != "replace"
        self.columns, self.schema = self._plan(load)
        self.load = load.renamed(pa.schema(self.columns.fields))
        self.work = table.ledger.folder / "work"
        with translated(table.path):
            shutil.rmtree(self.work, ignore_errors=True)
            self.work.mkdir(parents=True)
        resources.callback(self._tidy)
        self._staged = 0

    def write(self, batches: Iterable[pa.RecordBatch]) -> None:
        self._staged += self._spool("rows", self.load.schema, batches)

    def write_departed(self, keys: Iterable[pa.RecordBatch]) -> None:
        self._spool("departed", select_fields(self.schema, self.load.keys), keys)

    def publish(self, state: TableState) -> Outcome:
        table, draft = self.table, self.work / f"draft{''.join(self.table.path.suffixes[-1:])}"
        with translated(table.path):
            rows, loaded, deleted = self._all_rows(state)
            keys = self.load.keys if self.load.mode != "append" else ()
            total = writers.write(draft, table.format, self.schema, rows, keys, table.delimiter)
            upcoming = Manifest(
                states={**(table.manifest.states if table.is_ours else {}), state.pipeline: state},
                files={table.path.name: WrittenFile(rows=total, signature=signature(draft))},
                arrow_schema=encode_schema(self.schema),
            )
            table.ledger.commit(table.manifest, upcoming, {table.path.name: draft})
        return Outcome(loaded, deleted, total, self.schema, tuple(self.columns.changes))

    def _plan(self, load: Load) -> tuple[ColumnPlan, pa.Schema]:
        stored = partial(writers.stored, self.table.format)
        if not self.keeps_rows:
            if load.frozen and self.table.is_ours:
                plan_columns(load, self.table.schema(), stored)
            columns = plan_columns(load, None, stored)
            return columns, pa.schema(columns.fields)
        existing = self.table.schema()
        columns = plan_columns(load, existing, stored)
        if len(existing) and len(columns.added) == len(columns.fields) and not self.table.is_ours:
            raise invalid_config(
                f"{self.table.path} has none of the source's columns. If it is CSV, set config.delimiter."
            )
        planned = {field.name: field for field in columns.fields}
        return columns, pa.schema([*(planned.get(field.name, field) for field in existing), *columns.added])

    def _all_rows(self, state: TableState) -> tuple[Iterable[pa.RecordBatch], int, int]:
        """The file's rows after the load, and how many were loaded and deleted."""
        old = self.table.rows(self.schema) if self.keeps_rows else iter(())
        if self.load.mode != "upsert":
            return chain(old, (conform(batch, self.schema) for batch in self._spooled("rows"))), self._staged, 0
        # Imported here, since most runs need no DuckDB.
        from openetl_dagster.adapters.files.merge import Merge

        merge = self.resources.enter_context(closing(Merge(self.work / "merge.db", self.load, self.schema)))
        merge.add_existing(old)
        merge.staging.write(self._spooled("rows"))
        if (self.work / "departed").exists():
            merge.staging.write_departed(self._spooled("departed"))
        outcome = merge.publish(state)
        return merge.rows(), outcome.loaded, outcome.deleted

    def _spool(self, name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
        rows, options = 0, pa.ipc.IpcWriteOptions(compression="lz4")
        with translated(self.table.path), pa.ipc.new_stream(str(self.work / name), schema, options=options) as spool:
            for batch in batches:
                spool.write_batch(cast_batch(batch, schema))
                rows += batch.num_rows
        return rows

    def _spooled(self, name: str) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self.work / name)) as file:
            yield from pa.ipc.open_stream(file)

    def _tidy(self) -> None:
        # Settles a commit that was cut short, before its drafts go.
        with translated(self.table.path):
            self.table.ledger.load()
        shutil.rmtree(self.work, ignore_errors=True)
