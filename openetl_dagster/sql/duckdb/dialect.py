"""DuckDB's way of writing values and comparisons."""

import duckdb
import pyarrow as pa

from openetl_dagster.sql.dialect import Dialect
from openetl_dagster.types.columns import PADDED_NUMBER, family, is_number_text, type_name
from openetl_dagster.types.errors import invalid_config


class DuckDialect(Dialect):
    def literal(self, text: str) -> str:
        return str(duckdb.ConstantExpression(text))

    def searchable(self, field: pa.Field, *, ignore_case: bool) -> str:
        return self.by_code_point(self.quote(field.name))

    def by_code_point(self, value: str) -> str:
        """As text. A cast alone keeps the column's collation, under which `a` may equal `A`."""
        return f'(CAST({value} AS VARCHAR) COLLATE "C")'

    def comparable(self, field: pa.Field, *, ordered: bool) -> str:
        if is_number_text(field):
            raise invalid_config(f'"{field.name}" holds numbers too long to be compared or sorted here.')
        # An enum compares as its label.
        return self.searchable(field, ignore_case=False) if family(field.type) == "text" else self.quote(field.name)

    def fold_name(self, name: str) -> str:
        return name.encode().lower().decode()

    def exact(self, value: str, field: pa.Field) -> str:
        # Among intervals, a month equals 30 days.
        is_loose = family(field.type) in ("interval", "text") and not is_number_in_text(field)
        return self.by_code_point(value) if is_loose else self.indexed_key(value, field)

    def indexed_key(self, value: str, field: pa.Field) -> str:
        # 1.5 and 1.50 are one number.
        return rf"regexp_replace({value}, '{PADDED_NUMBER}', '\1\2')" if is_number_in_text(field) else value

    def digest(self, values: list[str]) -> str:
        return f"md5_number(to_json([{', '.join(f'CAST({value} AS VARCHAR)' for value in values)}]))"


def is_number_in_text(field: pa.Field) -> bool:
    """Whether it is a VARCHAR column of numbers that no decimal holds."""
    return is_number_text(field) and type_name(field) == "VARCHAR"
