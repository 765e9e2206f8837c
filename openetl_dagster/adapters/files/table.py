"""A table that lives in files, as its target sees it."""

import csv
import glob
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from openetl_dagster.adapters.files.config import COMPRESSIONS, FileConfig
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


class StoredTable:
    """One file, or one for each window under a folder of the same name: `orders/day=2026-03-01/data.parquet`."""

    def __init__(self, connection: Connection[FileConfig], table: str) -> None:
        self.path = connection.config.target_path(connection.directory, table)
        self.format = connection.config.target_format(self.path)
        self.delimiter = connection.config.delimiter or ("\t" if ".tsv" in self.path.suffixes else ",")
        self.extension = "".join(self.path.suffixes[-2 if self.path.suffix.lower() in COMPRESSIONS else -1 :])
        self.ledger = Ledger(self.path)
        with translated(self.path):
            self.manifest = self.ledger.load()
            intact = self.ledger.intact_files(self.manifest)
            folder = self.path.with_name(self.path.name.removesuffix(self.extension))
            found = [self.path, *sorted(folder.glob(f"*=*/data{glob.escape(self.extension)}"))]
            # By path from the ledger's root.
            self.files = [path.relative_to(self.ledger.root).as_posix() for path in found if path.is_file()]
        self._folder = folder.name
        self.is_whole = len(intact) == len(self.manifest.files)
        # Once one of its files is edited or comes from elsewhere, the table is someone else's.
        self.is_ours = bool(self.manifest.states) and set(self.files) == set(intact) and (bool(intact) or self.is_whole)

    @property
    def exists(self) -> bool:
        return self.is_ours or bool(self.files)

    def name_of(self, window: str) -> str:
        return f"{self._folder}/{window}/data{self.extension}" if window else self.path.name

    def schema(self) -> pa.Schema:
        if self.is_ours:
            return self.manifest.columns
        path = self.ledger.root / self.files[0]
        if self.format != "csv":
            config = FileConfig(path=str(path), format=self.format)
            return FileSource(Connection(config, "read", path.parent)).describe(path.name).schema
        # Someone else's CSV is kept as the text that it is.
        with translated(path), io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", newline="") as text:
            return pa.schema([(name, pa.string()) for name in next(csv.reader(text, delimiter=self.delimiter), [])])

    def rows(self, schema: pa.Schema, files: Iterable[str]) -> Batches:
        """In the columns of `schema`, with nulls in those that the table lacks."""
        for name in files:
            if len(have := self.schema()):
                for batch in read_known(self.ledger.root / name, self.format, have, self.delimiter, only=schema.names):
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
        yield from table.rows(pa.schema(map(table.schema().field, query.fields)), table.files)

    def _open(self, name: str) -> StoredTable:
        table = StoredTable(self.connection, name)
        if not table.exists:
            raise AdapterError(f"{table.path} has not been written yet.", ErrorCode.NOT_FOUND)
        return table
