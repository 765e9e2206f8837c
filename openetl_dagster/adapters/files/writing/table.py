"""A table that lives in files, as its target sees it."""

import csv
import io
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from itertools import chain
from pathlib import PurePosixPath

import pyarrow as pa

from openetl_dagster.adapters.files.config import FileConfig
from openetl_dagster.adapters.files.writing.manifest import ManifestStore
from openetl_dagster.adapters.storage.base import write_errors
from openetl_dagster.adapters.strategies.tables import TableSource
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import TableSchema
from openetl_dagster.formats.file import File
from openetl_dagster.formats.reading import plan_files, read_known
from openetl_dagster.formats.writers.row_groups import ParquetFile
from openetl_dagster.formats.writing import check_foreign
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.casting import conform
from openetl_dagster.types.columns import select_fields
from openetl_dagster.types.errors import AdapterError, ErrorCode


class StoredTable:
    def __init__(self, config: FileConfig, manifests: ManifestStore) -> None:
        self.manifests, self.label, path = manifests, manifests.location.label, PurePosixPath(manifests.location.path)
        self.format = config.target_format(path)
        self.delimiter = config.delimiter or ("\t" if ".tsv" in path.suffixes else ",")
        with write_errors(self.label):
            self.manifest, found = manifests.load(), self._list_files()
            # To a caller without the lock, another run's commit must not look like an edit.
            while (latest := manifests.load()) != self.manifest:
                self.manifest, found = latest, self._list_files()
            written = {name: file.signature for name, file in self.manifest.files.items() if name in found}
            intact = {name for name, signature in written.items() if manifests.store.is_intact(found[name], signature)}
        # A partition's file that no pipeline wrote is never read, replaced or removed.
        self.foreign_files = found.keys() - self.manifest.files.keys() - {path.name}
        self._found = {name: file for name, file in found.items() if name not in self.foreign_files}
        self.files = list(self._found)
        self.is_whole = len(intact) == len(self.manifest.files)
        # Once one of its files is edited or comes from elsewhere, the table is someone else's.
        self.is_ours = bool(self.manifest.states) and set(self.files) == intact and (bool(intact) or self.is_whole)
        self.exists = self.is_ours or bool(self.files)

    def check_rewritable(self, *, keeps_rows: bool) -> None:
        for file in () if self.is_ours else self._found.values():
            check_foreign(file, keeps_rows=keeps_rows)

    def schema(self) -> pa.Schema:
        if self.is_ours:
            return self.manifest.columns
        fields: dict[str, pa.Field] = {}
        for field in chain.from_iterable(self._schemas_found):
            if field.name not in fields or pa.types.is_null(fields[field.name].type):
                fields[field.name] = field
        return self._schemas_found[0] if len(self.files) == 1 else pa.schema(fields.values())

    def lost_columns(self) -> tuple[str, ...]:
        """The columns that a pipeline wrote, and that someone has since dropped from a file."""
        if self.is_ours or not self.manifest.states or self.format in ("xml", "excel"):
            return ()
        try:
            found = [set(schema.names) for schema in self._schemas_found if schema.names]
        except (AdapterError, csv.Error):
            # A file that cannot be read can still be replaced.
            return ()
        return tuple(name for name in self.manifest.columns.names if not all(name in names for names in found))

    def _list_files(self) -> dict[str, File]:
        """All files that have one of the table's names, whoever wrote them."""
        store, table = self.manifests.store, self.manifests.location
        files = [store.find(table.path, self.format), *store.glob(table.partition_folder, "*=*/data*", self.format)]
        return {file.path.removeprefix(table.root): file for file in files if file and table.includes(file.path)}

    @cached_property
    def _schemas_found(self) -> list[pa.Schema]:
        return [self._schema_of(file) for file in self._found.values()]

    def _schema_of(self, file: File) -> pa.Schema:
        if self.format != "csv":
            return plan_files([file], FileConfig(path=file.name, format=self.format))[0].schema
        # The columns of someone else's CSV are read as text, so that rewriting the file changes no value.
        with (
            write_errors(file.name),
            file.filesystem.open_input_stream(file.path, compression=file.compression) as stream,
            io.TextIOWrapper(stream, "utf-8-sig", newline="") as text,
        ):
            return pa.schema([(name, pa.string()) for name in next(csv.reader(text, delimiter=self.delimiter), [])])

    def parquet(self, name: str, schema: pa.Schema) -> ParquetFile:
        """For a file that a pipeline wrote, in columns of these types."""
        return ParquetFile(self._found[name], schema)

    def rows(self, schema: pa.Schema, files: Iterable[str]) -> Batches:
        """The rows of these files in the columns of `schema`. A column that the table lacks is null."""
        if (files := list(files)) and len(have := self.schema()):
            for name in files:
                for batch in read_known(self._found[name], have, self.delimiter, only=schema.names):
                    yield conform(batch, schema)


class WrittenFiles(TableSource[FileConfig]):
    """Reads back what a target wrote, in the types that it was given."""

    def __init__(self, connection: Connection[FileConfig], stored: Callable[[str], StoredTable]) -> None:
        super().__init__(connection)
        self._stored = cache(stored)

    def tables(self) -> list[str]:
        return []

    def table_schema(self, table: str) -> TableSchema:
        if not (stored := self._stored(table)).exists:
            raise AdapterError(f"{stored.label} has not been written yet.", ErrorCode.NOT_FOUND)
        return TableSchema(stored.schema())

    def read(self, query: Query) -> Batches:
        table = self._stored(query.table)
        yield from table.rows(select_fields(table.schema(), query.fields), table.files)

    def end_read(self) -> None:
        self._stored.cache_clear()
