"""Reads files through the file source alone, for tests that read hundreds of them."""

from functools import cached_property

import pyarrow as pa
from pyarrow.fs import LocalFileSystem

from openetl_dagster.adapters.files.config import FileConfig
from openetl_dagster.adapters.files.source import FileSource
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import ReadRequest
from openetl_dagster.formats.file import File
from openetl_dagster.formats.reading import read_known
from openetl_dagster.types.columns import select_fields
from openetl_dagster.types.errors import AdapterError
from openetl_dagster.types.text import to_text


class Files:
    def __init__(self, folder, path, on_bad_row=None, **config):
        self.source = FileSource(Connection(FileConfig(path=str(path), **config), "read", folder))
        self.request = ReadRequest("t", on_bad_row=on_bad_row)

    @cached_property
    def extract(self):
        return self.source.extract([self.request], self.source.resources)[0]

    def describe(self):
        return self.extract.schema

    def batches(self, *fields, **query):
        return self.extract.rows(Query("t", fields or tuple(self.describe().columns.names), **query))

    def table(self, *fields):
        columns = self.describe().columns
        return pa.Table.from_batches(self.batches(*fields), select_fields(columns, fields or columns.names))


def outcome(folder, path, *, skips, **config):
    """All that a read gives, in a form to compare: the types, the rows and the bad rows, or else the error."""
    bad = []
    try:
        table = Files(folder, path, bad.append if skips else None, **config).table()
    except AdapterError as error:
        return error.message, error.context
    rows = zip(*(to_text(column.combine_chunks()).to_pylist() for column in table.columns), strict=True)
    return table.schema, list(rows), [(error.message, error.context) for error in bad]


def read_back(path, format_, schema, delimiter=None):
    """Reads a file as the file target does."""
    disk = LocalFileSystem()
    return read_known(File.of(disk, disk.get_file_info(path.as_posix()), str(path), format_), schema, delimiter)
