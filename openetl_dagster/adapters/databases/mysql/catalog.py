"""What the server says about its tables."""

from dataclasses import replace

import pyarrow as pa

from openetl_dagster.adapters.databases.mysql.client import Client
from openetl_dagster.adapters.databases.mysql.types import Column
from openetl_dagster.core.errors import AdapterError, ErrorCode
from openetl_dagster.core.source import Shape


def table_shape(client: Client, relation: str) -> Shape | None:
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
        column = Column.declared(declaration, collation, comment or "", indexed=name in leading)
        # MariaDB's JSON is text with this check.
        if f"CHECK (json_valid({client.quote(name)}))" in definition and column.base == "longtext":
            column = replace(column, base="json")
        fields.append(column.field(name))
    return Shape(pa.schema(fields), tuple(name for index, _, name in parts if index == "PRIMARY"))


def query_shape(client: Client, relation: str) -> Shape:
    described = client.run(f"SELECT * FROM {relation} LIMIT 0")._result.fields
    return Shape(pa.schema(Column.of_result(one).field(one.name) for one in described))


def _definition(client: Client, relation: str) -> str:
    try:
        return str(client.rows(f"SET STATEMENT sql_mode = '' FOR SHOW CREATE TABLE {relation}")[0][1]).replace('"', "`")
    except AdapterError as error:
        # Reading a view or single columns needs no right to see the definition.
        if error.code == ErrorCode.AUTHENTICATION_FAILED:
            return ""
        raise
