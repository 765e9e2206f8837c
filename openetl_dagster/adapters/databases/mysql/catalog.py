"""Reads columns, keys and definition fingerprints from MySQL's catalog."""

import re
from dataclasses import replace

import pyarrow as pa

from openetl_dagster.adapters.databases.mysql.client import MySqlClient
from openetl_dagster.adapters.databases.mysql.types import MySqlType
from openetl_dagster.core.fingerprints import fingerprint
from openetl_dagster.core.source import TableSchema
from openetl_dagster.types.errors import AdapterError, ErrorCode


def table_schema(client: MySqlClient, relation: str) -> TableSchema | None:
    try:
        described = client.rows(f"SHOW FULL COLUMNS FROM {relation}")
    except AdapterError as error:
        if error.code == ErrorCode.NOT_FOUND:
            return None
        raise
    parts = [(row[2], row[3], row[4]) for row in client.rows(f"SHOW KEYS FROM {relation}")]
    leading = {name for _, place, name in parts if place == 1}
    definition = _definition(client, relation) if client.is_mariadb else ""
    fields = []
    for name, declaration, collation, *_, comment in described:
        declaration = declaration.decode() if isinstance(declaration, bytes) else declaration
        column = MySqlType.declared(declaration, collation, comment or "", indexed=name in leading)
        # MariaDB's JSON is text with this check.
        if f"CHECK (json_valid({client.quote(name)}))" in definition and column.base == "longtext":
            column = replace(column, base="json")
        fields.append(column.field(name))
    return TableSchema(pa.schema(fields), tuple(name for index, _, name in parts if index == "PRIMARY"))


def table_fingerprint(client: MySqlClient, table: str, seen: frozenset[str] = frozenset()) -> str:
    """Changes with each ALTER TABLE, or when another table gets the name. The server keeps no finer history."""
    place = f"table_schema = {client.literal(client.schema)} AND table_name = {client.literal(table)}"
    # create_time counts whole seconds. The columns reveal most changes that a second ALTER makes in the same second.
    rows = client.rows(
        f"SELECT 0, table_type, CAST(create_time AS CHAR) FROM information_schema.tables WHERE {place} UNION ALL "
        "SELECT ordinal_position, '', SHA2(CONCAT_WS(',', HEX(column_name), HEX(column_default), "
        f"HEX(generation_expression)), 256) FROM information_schema.columns WHERE {place} ORDER BY 1"
    )
    if not rows or rows[0][1] != "VIEW":
        return fingerprint(rows)
    views = client.rows(f"SELECT view_definition FROM information_schema.views WHERE {place}")
    # Without SHOW VIEW the text is empty.
    return query_fingerprint(client, "".join(text for (text,) in views), seen | {table})


def query_fingerprint(client: MySqlClient, sql: str, seen: frozenset[str] = frozenset()) -> str:
    """Changes with the SQL, and with the fingerprint of each table or view of this database that the SQL names."""
    names = (name for (name,) in client.rows(f"SHOW TABLES FROM {client.quote(client.schema)}"))
    used = [name for name in names if re.search(rf"(?<![\w$]){re.escape(name)}(?![\w$])", sql, re.IGNORECASE)]
    return fingerprint(sql, [table_fingerprint(client, name, seen) for name in sorted(set(used) - seen)])


def _definition(client: MySqlClient, relation: str) -> str:
    try:
        return str(client.rows(f"SET STATEMENT sql_mode = '' FOR SHOW CREATE TABLE {relation}")[0][1]).replace('"', "`")
    except AdapterError as error:
        # Reading a view or single columns needs no right to see the definition.
        if error.code == ErrorCode.AUTHENTICATION_FAILED:
            return ""
        raise
