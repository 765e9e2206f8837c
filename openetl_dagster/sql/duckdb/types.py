"""DuckDB's types, and the Arrow form in which each travels exactly."""

from typing import Literal

import duckdb
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from openetl_dagster.sql.duckdb.dialect import DuckDialect
from openetl_dagster.sql.duckdb.embedded import holdable
from openetl_dagster.types.columns import Native, column, family, native_of, type_name

DIALECT = "duckdb"
# A column of numbers that no decimal holds.
NUMBER_TEXT = column("", pa.string(), Native(DIALECT, "VARCHAR", "number"))

_ARROW = {
    "BOOLEAN": pa.bool_(),
    "TINYINT": pa.int8(),
    "SMALLINT": pa.int16(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "UTINYINT": pa.uint8(),
    "USMALLINT": pa.uint16(),
    "UINTEGER": pa.uint32(),
    "UBIGINT": pa.uint64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "VARCHAR": pa.string(),
    "BLOB": pa.binary(),
    "UUID": pa.uuid(),
    "JSON": pa.json_(),
    "DATE": pa.date32(),
    "TIME": pa.time64("us"),
    "TIME_NS": pa.time64("ns"),
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP_S": pa.timestamp("s"),
    "TIMESTAMP_MS": pa.timestamp("ms"),
    "TIMESTAMP_NS": pa.timestamp("ns"),
    "TIMESTAMP WITH TIME ZONE": pa.timestamp("us", "UTC"),
    "TIMESTAMPTZ_NS": pa.timestamp("ns", "UTC"),
    "INTERVAL": pa.month_day_nano_interval(),
    # Sums of integers have these types, so they must stay numbers.
    "HUGEINT": pa.decimal256(39, 0),
    "UHUGEINT": pa.decimal256(39, 0),
}
_SQL = {type_: name for name, type_ in _ARROW.items() if family(type_) not in ("decimal", "uuid", "json")}


def field_of(name: str, type_: DuckDBPyType) -> pa.Field:
    kinds: dict[str, Literal["plain", "number", "label"]] = {"varchar": "plain", "bignum": "number", "enum": "label"}
    limit = 6 if type_.id == "interval" else None
    return column(name, _arrow(type_), Native(DIALECT, str(type_), kinds.get(type_.id, "other"), limit))


def stored(field: pa.Field) -> pa.Field:
    native = native_of(field, DIALECT)
    # The type's name may come from a file's metadata. Parsing makes sure that it holds no other SQL.
    return field_of(field.name, duckdb.sqltype(native.sql if native else sql_type(holdable(field).type)))


def sql_type(type_: pa.DataType) -> str:
    """The type that DuckDB gives to Arrow data that it can hold."""
    kind = family(type_)
    if kind == "decimal":
        return f"DECIMAL({type_.precision},{type_.scale})"
    if kind == "list":
        return f"{sql_type(type_.value_type)}[]"
    if pa.types.is_map(type_):
        return f"MAP({sql_type(type_.key_type)}, {sql_type(type_.item_type)})"
    if kind == "nested":
        return f"STRUCT({', '.join(f'{DuckDialect().quote(child.name)} {sql_type(child.type)}' for child in type_)})"
    return kind.upper() if kind in ("uuid", "json") else _SQL[type_]


def transfer_field(field: pa.Field) -> pa.Field:
    """The Arrow type in which the column is handed to DuckDB."""
    return field if type_name(field) in ("TIMESTAMP_S", "TIMESTAMP_MS") else holdable(field)


def _arrow(type_: DuckDBPyType) -> pa.DataType:
    if str(type_) in _ARROW:
        return _ARROW[str(type_)]
    if type_.id == "decimal":
        return pa.decimal128(*(size for _, size in type_.children))
    if type_.id not in ("list", "array", "map", "struct"):
        return pa.string()
    members = [(name, _arrow(child)) for name, child in type_.children if isinstance(child, DuckDBPyType)]
    if type_.id == "struct":
        return pa.struct(members) if all(name for name, _ in members) else pa.string()
    return pa.map_(members[0][1], members[1][1]) if type_.id == "map" else pa.list_(members[0][1])
