"""The keys in row events, as the same values that a SELECT gives."""

import uuid
from collections.abc import Callable, Collection
from typing import Any

import pyarrow as pa
from pymysqlreplication.constants import FIELD_TYPE

from openetl_dagster.adapters.databases.mysql.log.binlog import UnreadableError
from openetl_dagster.adapters.databases.mysql.reader import MySqlReader
from openetl_dagster.adapters.databases.mysql.types import MySqlType
from openetl_dagster.types.columns import INSTANTS, family

# One character for each byte, so that the library hands text over undecoded.
_BYTES = "iso8859-1"
# MySQL's latin1 is Windows-1252, with its five gaps filled.
_LATIN1 = {code: bytes([code]).decode("cp1252", "ignore") or chr(code) for code in range(128, 160)}
_WIDE = ("ucs2", "utf16", "utf16le", "utf32")
_YEAR_ZERO = 1900
_HIDDEN = ("\0", MySqlType(""), False)


class RowReader:
    """Tells the library about a table's columns, so that the server need not log their names."""

    def __init__(self, schema: pa.Schema, wanted: Collection[str]) -> None:
        self._columns = [(field.name, MySqlType.of(field), field.name in wanted) for field in schema]

    def rows(self, event: Any) -> list[dict[str, Any]]:
        """The event's rows. They may have hidden columns after the table's own."""
        if len(event.columns) < len(self._columns):
            raise UnreadableError("other columns")
        for number, logged in enumerate(event.columns):
            name, column, is_wanted = self._columns[number] if number < len(self._columns) else _HIDDEN
            logged.name, logged.unsigned, logged.character_set_name = name, column.unsigned, _BYTES
            logged.enum_values = ["", *column.labels] if is_wanted else None
            if logged.type == FIELD_TYPE.DATE and not is_wanted:
                # INT24 has the same size as DATE, and cannot fail on February 31.
                logged.type = FIELD_TYPE.INT24
        try:
            return list(event.rows)
        except Exception as error:
            raise UnreadableError(type(error).__name__) from None

    def has_hidden_columns(self, event: Any) -> bool:
        return len(event.columns) > len(self._columns)


def key_batch(keys: list[tuple[Any, ...]], schema: pa.Schema) -> pa.RecordBatch:
    """A value that cannot be decoded becomes NULL, which makes the sync read the whole table."""
    arrays = []
    for field, values in zip(schema, zip(*keys, strict=True), strict=True):
        convert = _converter(MySqlType.of(field), family(field.type))
        try:
            arrays.append(pa.array([None if value is None else convert(value) for value in values], field.type))
        except (ValueError, TypeError, AttributeError, OverflowError, pa.ArrowException):
            arrays.append(pa.nulls(len(values), field.type))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _converter(column: MySqlType, kind: str) -> Callable[[Any], Any]:
    if column.base == "bit":
        return lambda bits: bool(int(bits)) if kind == "boolean" else int(bits, 2)
    if column.base == "year":
        return lambda year: year * (year != _YEAR_ZERO)
    if kind in ("integer", "decimal", *INSTANTS) or column.base == "enum":
        return lambda value: value
    if kind == "binary" or column.base == "uuid":
        # The log leaves out the zeros at the end of a fixed length.
        size = 16 if column.base == "uuid" else column.sizes[0] if column.base == "binary" else 0
        return lambda raw: raw.encode(_BYTES).ljust(size, b"\0")
    if kind == "uuid":
        return lambda text: uuid.UUID(text).bytes
    charset = column.collation.partition("_")[0]
    if kind != "text" or not column.base.endswith(("char", "text")) or charset in _WIDE:
        return lambda value: None
    if charset == "latin1":
        return lambda raw: raw.translate(_LATIN1)
    return lambda raw: raw.encode(_BYTES).decode("utf-8" if charset.startswith("utf8") else "ascii")


def key_condition(session: MySqlReader, keys: pa.RecordBatch) -> str:
    """A condition that an index can serve. It may also match keys that the collation takes for equal."""
    names = list(map(session.quote, keys.schema.names))
    columns = [[_literal(session, field, value) for value in keys[field.name].to_pylist()] for field in keys.schema]
    if len(names) == 1:
        return f"{names[0]} IN ({', '.join(columns[0])})"
    rows = (" AND ".join(map("{} = {}".format, names, row)) for row in zip(*columns, strict=True))
    return f"({' OR '.join(rows)})"


def _literal(session: MySqlReader, field: pa.Field, value: Any) -> str:
    if isinstance(value, int):
        return f"{value:d}"
    return f"X'{value.hex()}'" if isinstance(value, bytes) else session.compared(field, value)
