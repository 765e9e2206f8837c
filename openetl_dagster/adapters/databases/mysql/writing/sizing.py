"""Sizes a new table's text columns: a key column needs a length, and InnoDB limits the size of a key and of a row."""

from collections.abc import Callable
from dataclasses import replace

from openetl_dagster.adapters.databases.mysql.types import MySqlType

# InnoDB's limits, less room for the columns that are not text.
KEY_BYTES, _ROW_BYTES, _OTHER_BYTES = 3072, 65000, 32
# A row must also fit half a page. A value can leave the page only if its type allows more than 255 bytes.
_PAGE_BYTES, _ALWAYS_IN_PAGE, _POINTER_BYTES = 8000, 255, 41
_SHORTENED = {"longtext": "varchar", "json": "varchar", "longblob": "varbinary"}


def sizing(columns: dict[str, MySqlType], keys: set[str]) -> Callable[[str, MySqlType], MySqlType]:
    """Gives a function from a column's name and type to the type that fits in a table with these columns."""
    varying = {name: 4 * column.sizes[0] for name, column in columns.items() if column.base.startswith("var")}
    is_wide = sum(varying.values()) + _OTHER_BYTES * len(columns) + KEY_BYTES > _ROW_BYTES
    is_crowded = sum(_in_page(column, is_key=name in keys) for name, column in columns.items()) > _PAGE_BYTES
    has_lengths = all(columns[key].base not in _SHORTENED for key in keys & columns.keys())
    fits = has_lengths and sum(varying.get(key, _OTHER_BYTES) for key in keys) <= KEY_BYTES
    loose = [key for key in keys if key in varying or (key in columns and columns[key].base in _SHORTENED)]
    share = (KEY_BYTES - _OTHER_BYTES * (len(keys) - len(loose))) // 4 // max(len(loose), 1)

    def sized(name: str, column: MySqlType) -> MySqlType:
        leaves_the_row = is_wide or (is_crowded and _in_page(column, is_key=False) > _POINTER_BYTES)
        if name in keys:
            if column.base in _SHORTENED:
                mark = "json" if column.base == "json" else column.mark
                return MySqlType(_SHORTENED[column.base], (share,), mark=mark)
            if column.base.startswith("var") and not fits:
                return replace(column, sizes=(min(column.sizes[0], share),))
        elif column.base.startswith("var") and not column.mark and leaves_the_row:
            return MySqlType("longtext" if column.base == "varchar" else "longblob")
        return column

    return sized


def _in_page(column: MySqlType, *, is_key: bool) -> int:
    """The most bytes that the column takes of its row's page."""
    if column.base in _SHORTENED:
        return KEY_BYTES if is_key else _POINTER_BYTES
    if not column.base.startswith("var"):
        return _OTHER_BYTES
    size = column.sizes[0] * (4 if column.base == "varchar" else 1)
    return size + 2 if is_key or size <= _ALWAYS_IN_PAGE else _POINTER_BYTES
