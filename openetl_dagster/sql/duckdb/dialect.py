"""DuckDB's way of writing values and comparisons."""

import duckdb
import pyarrow as pa

from openetl_dagster.sql.dialect import Dialect
from openetl_dagster.types.columns import family, is_number_text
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
