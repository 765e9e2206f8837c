"""DuckDB's way of writing values and comparisons."""

import pyarrow as pa

from openetl_dagster.sql.dialect import Dialect
from openetl_dagster.types.columns import PADDED_NUMBER, family, is_number_text, type_name
from openetl_dagster.types.errors import invalid_config


class DuckDialect(Dialect):
    def literal(self, text: str) -> str:
        # Imported late, since every source imports this module and many never need DuckDB.
        import duckdb

        return str(duckdb.ConstantExpression(text))

    def searchable(self, field: pa.Field, *, ignore_case: bool) -> str:
        return self.by_code_point(self.quote(field.name))

    def by_code_point(self, value: str) -> str:
        """The value as text that compares by code point. A cast alone keeps a collation in which `a` equals `A`."""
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
    """Whether the field is a VARCHAR column that holds numbers too long for a DECIMAL."""
    return is_number_text(field) and type_name(field) == "VARCHAR"
