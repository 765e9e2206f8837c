"""Maps SQLite's declared and inferred types to Arrow, and Arrow's types to SQLite's."""

import re

import pyarrow as pa

from openetl_dagster.adapters.databases.sqlite.inference import EXACT_DIGITS
from openetl_dagster.types.columns import INSTANTS, Native, column, family, is_number_text, native_of

DIALECT = "sqlite"
_DECIMAL = re.compile(r"(?:DECIMAL_TEXT|DECIMAL|NUMERIC|NUMBER) ?\( *(\d+) *(?:, *(\d+) *)?\)")
_BY_AFFINITY = {"INTEGER": pa.int64(), "TEXT": pa.string(), "REAL": pa.float64(), "NUMERIC": pa.float64()}
_BY_WORD = {
    r"BOOL.*|BIT": pa.bool_(),
    r"DATE": pa.date32(),
    r"TIMESTAMPTZ|TIMESTAMP WITH TIME ZONE": pa.timestamp("us", "UTC"),
    r"DATETIME.*|TIMESTAMP.*": pa.timestamp("us"),
    r"TIME": pa.time64("us"),
    r"JSON.*": pa.json_(),
    r"UUID": pa.uuid(),
    r".*BLOB.*|BYTEA|(VAR)?BINARY.*": pa.binary(),
    r"|ANY": pa.null(),
}
_TYPE_FOR = {
    **{kind: kind.upper() for kind in ("boolean", "uuid", "time", *INSTANTS)},
    # An INTEGER key would turn NULL into a new number.
    "integer": "BIGINT",
    "float": "REAL",
    "binary": "BLOB",
    # Without TEXT in its name, SQLite would turn the document `1.10` into a number.
    **dict.fromkeys(("json", "list", "nested"), "JSON_TEXT"),
}


def affinity(declared: str) -> str:
    """SQLite's rule for what a column converts its values to."""
    rules = {"INT": "INTEGER", "CHAR|CLOB|TEXT": "TEXT", "BLOB|^$|^ANY$": "BLOB", "REAL|FLOA|DOUB": "REAL"}
    return next((name for words, name in rules.items() if re.search(words, declared.upper())), "NUMERIC")


def declared_field(name: str, declared: str) -> pa.Field:
    upper = declared.upper()
    type_ = next((type_ for words, type_ in _BY_WORD.items() if re.fullmatch(words, upper)), None)
    if (size := _DECIMAL.fullmatch(upper)) and int(size[2] or 0) <= int(size[1]) and 0 < int(size[1]) <= 76:
        type_ = (pa.decimal128 if int(size[1]) <= 38 else pa.decimal256)(int(size[1]), int(size[2] or 0))
    type_ = type_ or _BY_AFFINITY[affinity(upper)]
    return column(name, type_, Native(DIALECT, declared, "number" if upper == "DECIMAL_TEXT" else "plain"))


def inferred_field(declared: pa.Field, seen: set[str]) -> pa.Field:
    """The field that fits all values. `seen` has each distinct result of `kind_of` for the column."""
    words = [(*one.split(), "")[:2] for one in seen - {"null"}]
    storages, meanings = {storage for storage, _ in words}, {meaning for _, meaning in words} - {"infinite"}
    kind, unit = family(declared.type), "ns" if any(one.endswith("fine") for one in seen) else "us"
    if kind in INSTANTS and meanings == {"timestamptz"}:
        type_ = pa.timestamp(unit, "UTC")
    elif kind in INSTANTS and meanings and meanings <= {"date", "timestamp"}:
        type_ = pa.date32() if kind == "date" and meanings == {"date"} else pa.timestamp(unit)
    elif meanings <= {"number" if is_number_text(declared) else kind}:
        type_ = pa.time64(unit) if kind == "time" else declared.type
    elif storages <= {"integer", "long"}:
        type_ = pa.int64()
    elif storages <= {"integer", "real"}:
        type_ = pa.float64()
    elif storages == {"blob"}:
        type_ = pa.binary()
    elif storages == {"text"} and kind == "text" and not is_number_text(declared):
        return declared
    else:
        numbers = storages <= {"integer", "long", "real"}
        return column(declared.name, pa.string(), Native(DIALECT, "ANY", "number" if numbers else "plain"))
    if type_ == declared.type:
        return declared
    return column(declared.name, type_, Native(DIALECT, _TYPE_FOR[family(type_)]))


def stored(field: pa.Field) -> pa.Field:
    kind, type_, own = family(field.type), field.type, native_of(field, DIALECT)
    type_ = type_.value_type if pa.types.is_dictionary(type_) else type_
    if pa.types.is_uint64(type_):
        return declared_field(field.name, "DECIMAL_TEXT(20,0)")
    if kind == "decimal" and 0 <= type_.scale <= type_.precision:
        was_real = own and affinity(own.sql) == "NUMERIC" and type_.precision <= EXACT_DIGITS
        declared = "NUMERIC" if was_real else "DECIMAL_TEXT"
        return declared_field(field.name, f"{declared}({type_.precision},{type_.scale})")
    if kind == "decimal" or is_number_text(field):
        return declared_field(field.name, "DECIMAL_TEXT")
    held = declared_field(field.name, _TYPE_FOR.get(kind, "TEXT"))
    is_fine = kind in ("time", "timestamp", "timestamptz") and type_.unit == "ns"
    return held.with_type(pa.timestamp("ns", "UTC") if kind == "timestamptz" else type_) if is_fine else held


def column_affinity(field: pa.Field) -> str:
    native = native_of(field, DIALECT)
    return affinity(native.sql if native else "")
