"""A table that lives in files, as its target sees it."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from openetl_dagster.adapters.files.config import FileConfig
from openetl_dagster.adapters.files.manifest import Ledger
from openetl_dagster.adapters.files.readers import read_known
from openetl_dagster.adapters.files.source import FileSource
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.casting import cast_batch
from openetl_dagster.core.errors import AdapterError, ErrorCode
from openetl_dagster.core.source import Batches, Query, Shape, Source


@contextmanager
def translated(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise AdapterError(f"Cannot write {path}: {reason}.", ErrorCode.UPLOAD_FAILED) from error


class FileTable:
    def __init__(self, connection: Connection[FileConfig], table: str) -> None:
        self.connection = connection
        self.path = connection.config.target_path(connection.directory, table)
        self.format = connection.config.target_format(self.path)
        self.delimiter = connection.config.delimiter or ("\t" if ".tsv" in self.path.suffixes else ",")
        self.ledger = Ledger(self.path)
        with translated(self.path):
            self.manifest = self.ledger.load()
            self.is_ours = self.ledger.is_intact(self.manifest)

    @property
    def exists(self) -> bool:
        return self.is_ours or self.path.exists()

    def schema(self) -> pa.Schema:
        if self.is_ours:
            return self.manifest.columns
        if self.format == "parquet":
            config = FileConfig(path=str(self.path), format="parquet")
            return FileSource(Connection(config, "read", self.path.parent)).describe(self.path.name).schema
        # Someone else's CSV is kept as the text that it is.
        with translated(self.path), io.TextIOWrapper(pa.input_stream(self.path), "utf-8-sig", newline="") as text:
            return pa.schema([(name, pa.string()) for name in next(csv.reader(text, delimiter=self.delimiter), [])])

    def rows(self, schema: pa.Schema) -> Batches:
        """All rows in the columns of `schema`, with nulls in those that the table lacks."""
        have = self.schema()
        for batch in read_known(self.path, self.format, have, self.delimiter) if len(have) else ():
            yield conform(batch, schema)


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    present = set(batch.schema.names)
    arrays = [batch.column(name) if name in present else pa.nulls(batch.num_rows) for name in schema.names]
    return cast_batch(pa.RecordBatch.from_arrays(arrays, schema.names), schema)


class WrittenFiles(Source[FileConfig]):
    """Reads back what a target wrote, in the types that it was given."""

    def list_tables(self) -> list[str]:
        return []

    def describe(self, table: str) -> Shape:
        return Shape(self._open(table).schema())

    def read(self, query: Query) -> Batches:
        table = self._open(query.table)
        yield from table.rows(pa.schema(map(table.schema().field, query.fields)))

    def _open(self, name: str) -> FileTable:
        table = FileTable(self.connection, name)
        if not table.exists:
            raise AdapterError(f"{table.path} has not been written yet.", ErrorCode.NOT_FOUND)
        return table
