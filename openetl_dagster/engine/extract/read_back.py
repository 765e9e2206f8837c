"""Reads a table that a target has written."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import pyarrow as pa

from openetl_dagster.core.load import Load
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Extract, ReadRequest, Source, TableSchema
from openetl_dagster.core.target import Target
from openetl_dagster.engine.history import without_stamps
from openetl_dagster.sql.duckdb.filtering import read
from openetl_dagster.types.columns import find_column, select_fields


@contextmanager
def read_back(
    reader: Source[Any], table: str, select: Callable[[pa.Schema], Query] | None = None
) -> Iterator[tuple[Extract, Query]]:
    """Takes the target's `reader()`, and closes it. Gives what `read` needs for the selected rows."""
    with closing(reader), ExitStack() as resources:
        (extract,) = reader.extract([request := ReadRequest(table, select)], resources)
        yield extract, request.query(extract.schema.columns)


def read_table(target: Target[Any], table: str, select: Callable[[pa.Schema], Query] | None = None) -> pa.Table:
    with read_back(target.reader(), table, select) as (extract, query):
        batches = list(read(extract, query)) if query.fields else []
        return pa.Table.from_batches(batches, select_fields(extract.schema.columns, query.fields))


def stored_schema(target: Target[Any], table: str) -> TableSchema:
    """Without the time columns of a table that keeps old rows."""
    with closing(target.reader()) as reader:
        stored = reader.describe([table])[table]
    columns = select_fields(stored.columns, without_stamps(stored.columns.names))
    return TableSchema(columns, without_stamps(stored.primary_key))


def stored_names(target: Target[Any], load: Load, stored: pa.Schema) -> dict[str, str]:
    """For each of the load's columns that the table has, its name there."""
    wanted = filter(None, (*load.schema.names, load.end_column))
    return {name: found for name in wanted if (found := find_column(stored.names, target.column_name(name)))}
