"""Infers a table's types from all of its values, since a SQLite column can hold any value."""

import pyarrow as pa

from openetl_dagster.adapters.databases.sqlite.client import SqliteClient
from openetl_dagster.adapters.databases.sqlite.types import inferred_field
from openetl_dagster.core.source import TableSchema
from openetl_dagster.types.columns import family, is_number_text

_EXACT_IN_FLOAT = 2**53


def infer_schema(client: SqliteClient, declared: TableSchema, relation: str) -> TableSchema:
    kinds = ", ".join(f"group_concat(DISTINCT {_kind(client.quote(field.name), field)})" for field in declared.columns)
    (found,) = client.rows(f"SELECT {kinds} FROM {relation}")
    seen = [set(listed.split(",")) if listed else set() for listed in found]
    schema = pa.schema(map(inferred_field, declared.columns, seen))
    # SQLite lets a primary key hold NULL, and both 1 and '1'. Such a key is not unique in a target.
    stored_as = [{kind.split()[0] for kind in seen[schema.names.index(key)]} for key in declared.primary_key]
    is_key = all("null" not in ways and ("text" not in ways or len(ways) == 1) for ways in stored_as)
    return TableSchema(schema, declared.primary_key if is_key else ())


def _kind(name: str, field: pa.Field) -> str:
    """SQL for a value's storage class, then a space, then what `values.meaning` says about it."""
    kind = "number" if is_number_text(field) else family(field.type)
    short = f"{name} BETWEEN -{_EXACT_IN_FLOAT} AND {_EXACT_IN_FLOAT}"
    stored_as = f"CASE typeof({name}) WHEN 'integer' THEN iif({short}, 'integer', 'long') ELSE typeof({name}) END"
    if kind in ("null", "integer", "float", "text", "binary"):
        return stored_as
    sizes = f", {field.type.precision - field.type.scale}, {field.type.scale}" if kind == "decimal" else ""
    meaning = f"openetl_meaning({name}, '{kind}'{sizes})"
    if kind == "boolean":
        meaning = f"iif({name} IN (0, 1), 'boolean', '')"
    return f"iif({name} IS NULL, 'null', {stored_as} || ' ' || {meaning})"
