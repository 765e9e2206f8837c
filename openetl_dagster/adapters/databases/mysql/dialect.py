"""MySQL's way of writing names, values and comparisons."""

import hashlib
import math
import re
import sys
from collections.abc import Iterable
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa

from openetl_dagster.adapters.databases.mysql.types import MySqlType, printed_in_full
from openetl_dagster.config.filters import Condition, SortKey
from openetl_dagster.sql.dialect import Dialect
from openetl_dagster.types.columns import INSTANTS, family, is_number_text
from openetl_dagster.types.errors import invalid_config
from openetl_dagster.types.operands import Operand, operand

MAX_NAME_LENGTH = 64
_NOT_IN_NAMES = re.compile("[\0\U00010000-\U0010ffff]|\\s+$")
_IN_EVERY_CHARSET = re.compile(r"[\w .-]*", re.ASCII)
_ENDS_OF_TIME = {"infinity": datetime.max, "-infinity": datetime.min}


class MySqlDialect(Dialect):
    is_mariadb: bool
    text_type = "longtext"

    @property
    def collation(self) -> str:
        """Compares by code point, and counts trailing spaces."""
        return "utf8mb4_nopad_bin" if self.is_mariadb else "utf8mb4_0900_bin"

    def quote(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def literal(self, text: str) -> str:
        # Hex means the same under every sql_mode.
        return f"_utf8mb4 X'{text.encode().hex()}'"

    def fit_name(self, name: str) -> str:
        allowed = _NOT_IN_NAMES.sub("_", name)
        if allowed == name and len(name) <= MAX_NAME_LENGTH:
            return name
        return f"{allowed[: MAX_NAME_LENGTH - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"

    def comparable(self, field: pa.Field, *, ordered: bool) -> str:
        if is_number_text(field):
            raise invalid_config(f'"{field.name}" holds numbers too long to be compared or sorted here.')
        if family(field.type) in ("text", "uuid"):
            return self.searchable(field, ignore_case=False)
        return self.quote(field.name) + " + 0" * (MySqlType.of(field).base in ("bit", "year"))

    def searchable(self, field: pa.Field, *, ignore_case: bool) -> str:
        return self._text(self.quote(field.name) + " + 0" * (family(field.type) == "integer"), ignore_case)

    def matches(self, field: pa.Field, operator: str, pattern: str) -> str:
        ignore_case, escape = "ILIKE" in operator, self.literal("\\")
        text, wanted = self.searchable(field, ignore_case=ignore_case), self._text(self.literal(pattern), ignore_case)
        return f"{text} {operator.replace('ILIKE', 'LIKE')} {wanted} ESCAPE {escape}"

    def compared(self, field: pa.Field, value: Operand) -> str:
        kind = family(field.type)
        if isinstance(value, float):
            if math.isfinite(value) and pa.types.is_float32(field.type):
                value = float(np.float32(value))
            # MySQL has no infinity or NaN, so the largest float stands in for them.
            largest = -sys.float_info.max if value < 0 else sys.float_info.max
            return f"{value if math.isfinite(value) else largest:.17e}"
        if kind in INSTANTS:
            moment = _ENDS_OF_TIME[value] if isinstance(value, str) else value
            if isinstance(moment, datetime):
                naive = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
                return f"CAST('{naive.isoformat(' ')}' AS DATETIME(6))"
            assert isinstance(moment, date)
            return f"CAST('{moment.isoformat()}' AS DATE)"
        return f"CAST({self.value(value)} AS TIME(6))" if kind in ("time", "interval") else self.value(value)

    def order_by(self, sort: Iterable[SortKey], schema: pa.Schema) -> str:
        keys = []
        for key in sort:
            field = schema.field(key.field)
            missing, value = self._missing(field), self.comparable(field, ordered=True)
            keys += [missing, f"IF({missing}, NULL, {value}) {key.type}"]
        return f" ORDER BY {', '.join(keys)}" if keys else ""

    def fold_column(self, name: str) -> str:
        return name.lower()

    def pairs(self, rows: list[tuple[str, str]], alias: str, names: tuple[str, str]) -> str:
        selects = [f"SELECT {self.literal(a)} AS {names[0]}, {self.literal(b)} AS {names[1]}" for a, b in rows]
        return f"({' UNION ALL '.join(selects)}) AS {alias}"

    def cast_text(self, value: str) -> str:
        return f"CAST({value} AS CHAR)"

    def as_text(self, field: pa.Field) -> str:
        name, kind = self.quote(field.name), family(field.type)
        if kind == "binary":
            return rf"CONCAT('\\x', LOWER(HEX({name})))"
        text = self.cast_text(printed_in_full(name, field) if kind == "float" else name)
        return f"CONCAT({text}, '+00:00')" if kind == "timestamptz" else text

    def as_instant(self, text: str) -> str:
        offset = f"REGEXP_SUBSTR(SUBSTRING({text}, 12), '[+-][0-9:]+$')"
        bare = f"CONCAT(LEFT({text}, 11), REGEXP_REPLACE(SUBSTRING({text}, 12), '[Z+-].*', ''))"
        local = f"CAST(REPLACE({bare}, 'T', ' ') AS DATETIME(6))"
        digits = f"RPAD(REPLACE(COALESCE(NULLIF({offset}, ''), '+'), ':', ''), 5, '0')"
        minutes = f"(SUBSTRING({digits}, 2, 2) * 60 + RIGHT({digits}, 2)) * IF(LEFT({digits}, 1) = '-', -1, 1)"
        return f"({local} - INTERVAL ({minutes}) MINUTE)"

    def exact(self, value: str, field: pa.Field) -> str:
        kind = family(field.type)
        if kind in ("text", "json", "uuid"):
            return f"CAST(CAST({value} AS CHAR) AS BINARY)"
        return f"CAST({value} AS BINARY)" if kind == "binary" else printed_in_full(value, field)

    def delete_from(self, relation: str, alias: str) -> str:
        return f"DELETE {alias} FROM {relation} AS {alias}"

    def update_from(self, table: str, stage: str, names: list[str]) -> str:
        return f"UPDATE {table} AS t, {stage} AS s SET {', '.join(f't.{name} = s.{name}' for name in names)}"

    def differs(self, left: list[str], right: list[str]) -> str:
        return "NOT (" + " AND ".join(f"{a} <=> {b}" for a, b in zip(left, right, strict=True)) + ")"

    def digest(self, values: list[str]) -> str:
        # Each value is hashed separately, since a text longer than max_allowed_packet would become NULL.
        each = ", ".join(f"COALESCE(SHA2({value}, 256), '-')" for value in values)
        return f"CAST(SHA2(CONCAT({each}), 256) AS BINARY(64))"

    def _condition(self, condition: Condition, field: pa.Field) -> str:
        name, operator = self.quote(field.name), condition.operator
        if operator.endswith("NULL"):
            return f"({'NOT ' * ('NOT' in operator)}{self._missing(field)})"
        test = super()._condition(condition, field)
        if not condition.values:
            return test
        if family(field.type) in INSTANTS:
            return f"({test} AND NOT {self._zero_date(field)})"
        column = MySqlType.of(field)
        if operator in ("=", "IN") and column.base == "varchar" and family(field.type) == "text":
            texts = [str(operand(field, value)) for value in condition.values]
            if column.collation.startswith("utf8mb4") or all(map(_IN_EVERY_CHARSET.fullmatch, texts)):
                # The exact test cannot use an index. This looser one can.
                return f"({test} AND {name} IN ({', '.join(map(self.literal, texts))}))"
        return test

    def _missing(self, field: pa.Field) -> str:
        zero = f" OR {self._zero_date(field)}" if family(field.type) in INSTANTS else ""
        return f"({self.quote(field.name)} IS NULL{zero})"

    def _zero_date(self, field: pa.Field) -> str:
        """A test for dates that are read as NULL. An indexed column skips the test for 2026-00-00, to use its index."""
        name, column = self.quote(field.name), MySqlType.of(field)
        partly = "" if column.indexed or column.base == "timestamp" else f" OR MONTH({name}) = 0 OR DAY({name}) = 0"
        first = "1970-01-01 00:00:01" if column.base == "timestamp" else "0001-01-01"
        return f"({name} < '{first}'{partly})"

    def _text(self, value: str, ignore_case: bool) -> str:
        text = f"CONVERT({value} USING utf8mb4)"
        if ignore_case:
            text = f"LOWER({text} COLLATE utf8mb4_unicode_520_ci)"
        return f"{text} COLLATE {self.collation}"
