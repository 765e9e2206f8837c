"""Keeps a table's sequences ahead of the values that a load brings, so that an application's next insert works."""

import re

from openetl_dagster.sql.writer import SqlWriter


def advance_sequences(session: SqlWriter, where: str, relations: list[str], loaded: list[str]) -> None:
    """`where` finds the table in DuckDB's catalog. `relations` are the table and its stage."""
    sequences = session.rows(
        "SELECT column_name, column_default, s.database_name, s.schema_name, sequence_name, increment_by > 0, "
        "coalesce(last_value::HUGEINT + increment_by, start_value), min_value, max_value "
        f"FROM (FROM duckdb_columns() WHERE {where} AND numeric_scale = 0 AND column_default NOT NULL) "
        "JOIN duckdb_dependencies() ON refobjid = table_oid JOIN duckdb_sequences() AS s ON objid = sequence_oid"
    )
    for column, default, *path, rises, upcoming, low, high in sequences:
        if column not in loaded or not re.fullmatch(rf"""(?i)nextval\('(.*\.)?"?{re.escape(path[-1])}"?'\)""", default):
            continue
        values = " UNION ALL ".join(f"SELECT {session.quote(column)} AS value FROM {one}" for one in relations)
        furthest = f"{'max' if rises else 'min'}(value)::BIGINT"
        last = session.scalar(f"SELECT {furthest} FROM ({values}) WHERE value BETWEEN {low:d} AND {high:d}")
        if last is not None and (last >= upcoming if rises else last <= upcoming):
            session.rows(f"SELECT setval({session.literal('.'.join(map(session.quote, path)))}, {last:d})")
