"""The types that a lambda computes with."""

import polars as pl

BOOL, INT, FLOAT, TEXT, DATE = pl.Boolean(), pl.Int64(), pl.Float64(), pl.String(), pl.Date()
TEXT_LIST = pl.List(TEXT)
WHOLE = (BOOL, INT)
NUMBERS = (BOOL, INT, FLOAT)


def type_of(value: object) -> pl.DataType:
    types: dict[type, pl.DataType] = {bool: BOOL, int: INT, float: FLOAT, str: TEXT}
    return types[type(value)]


def type_name(type_: pl.DataType) -> str:
    names: dict[pl.DataType, str] = {BOOL: "boolean", INT: "integer", FLOAT: "float", TEXT: "string"}
    return names.get(type_) or type_.base_type().__name__.lower()
