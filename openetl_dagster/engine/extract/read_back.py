"""Reads a table that a target has written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import pyarrow as pa

from openetl_dagster.config.filters import Condition, all_of, conditions, rename_fields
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


def live_keys(target: Target[Any], load: Load, keys: Sequence[str], stored: pa.Schema) -> Query:
    """The query for these columns of the rows that the load stands for. It has no fields if the table lacks one."""
    names = stored_names(target, load, stored)
    live = Condition(field=load.end_column, operator="IS NULL") if load.end_column in names else None
    where = all_of(live, load.where)
    if not {*keys, *(one.field for one in conditions(where))} <= names.keys():
        return Query(load.table, ())
    return Query(load.table, tuple(names[key] for key in keys), where and rename_fields(where, names))


def stored_names(target: Target[Any], load: Load, stored: pa.Schema) -> dict[str, str]:
    """For each of the load's columns that the table has, its name there."""
    wanted = filter(None, (*load.schema.names, load.end_column))
    return {name: found for name in wanted if (found := find_column(stored.names, target.column_name(name)))}
