"""Reading from any SQL database: tables, custom queries and column lists."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, Self, TypeVar

import pyarrow as pa

from openetl_dagster.adapters.databases.config import SqlConfig
from openetl_dagster.config.filters import Condition, all_of
from openetl_dagster.config.problems import suggest
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Source, TableSchema
from openetl_dagster.core.state import BOOKKEEPING
from openetl_dagster.sql.writer import Session
from openetl_dagster.types.columns import INSTANTS, family, type_name
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config

SqlConfigT = TypeVar("SqlConfigT", bound=SqlConfig)
SessionT = TypeVar("SessionT", bound=Session)


class SqlSource(Source[SqlConfigT], Generic[SqlConfigT, SessionT]):
    def __init__(self, connection: Connection[SqlConfigT], borrowed: SessionT | None = None) -> None:
        super().__init__(connection)
        self.session = borrowed or self.connect()
        if borrowed is None:
            self.resources.callback(self.session.close)
        self.reads_table = connection.endpoint == "table_query"
        self.shapes: dict[str, TableSchema] = {}

    @abstractmethod
    def connect(self) -> SessionT: ...

    def list_tables(self) -> list[str]:
        names = [] if self.config.custom_query else self.session.list_tables()
        return [name for name in names if not name.startswith(BOOKKEEPING)]

    def describe(self, table: str) -> TableSchema:
        if table not in self.shapes:
            shape = self._table_shape(table) if self.reads_table else self.session.query_shape(self.relation(table))
            if repeated := [name for name, count in Counter(shape.schema.names).items() if count > 1]:
                raise invalid_config(f'custom_query gives two columns named "{repeated[0]}". Rename one with AS.')
            self.shapes[table] = shape
        return self.shapes[table]

    def twin(self) -> Self:
        twin = type(self)(self.connection)
        twin.shapes, twin.refuse, twin.warn = dict(self.shapes), self.refuse, self.warn
        return twin

    def holds(self, table: str, identity: str) -> bool:
        return self.reads_table and self.session.identity(table) == identity

    def maximum(self, query: Query) -> str | None:
        schema = self.describe(query.table).schema
        field = schema.field(query.fields[0])
        finite = Condition(field=field.name, operator="BETWEEN", value=["0001-01-02", "9999-12-30"])
        query = replace(query, filter=all_of(query.filter, finite if family(field.type) in INSTANTS else None))
        highest = self.session.cast_text(f"max({self.session.comparable(field, ordered=True)})")
        text: str | None = self.session.scalar(
            self.session.select(query, schema, self.relation(query.table), [highest])
        )
        return text

    def shows_present_rows(self, table: str, keys: Sequence[str], cursor: str) -> bool:
        """A view or query does. A table may be a queue, which is emptied and then gets an old version late."""
        if self.reads_table and self.session.fold_name(table) in map(self.session.fold_name, self.list_tables()):
            return False
        session, schema, relation = self.session, self.describe(table).schema, self.relation(table)
        unstamped, stamped = (
            session.where(Condition(field=cursor, operator=test), schema) for test in ("IS NULL", "IS NOT NULL")
        )
        first, names = f"SELECT 1 FROM {relation} WHERE {unstamped}", session.names(keys)
        # A row with no stamp is always read, while a stamped one of its key may lie below the range.
        mixed = f"{first} AND ({names}) IN (SELECT {names} FROM {relation} WHERE {stamped})"
        # The first test is cheap, and most often settles it.
        return not all(session.rows(f"{statement} LIMIT 1") for statement in (first, mixed))

    def relation(self, table: str) -> str:
        if self.config.custom_query:
            # On lines of its own, since it may end in a comment.
            return f"(\n{self.config.custom_query.strip().rstrip(';')}\n) AS custom_query"
        if self.reads_table:
            return self.session.relation(table)
        rows = [(field.name, type_name(field)) for field in self._table_shape(table).schema]
        return self.session.pairs(rows, "table_columns", ("column_name", "data_type"))

    def _table_shape(self, table: str) -> TableSchema:
        shape = self.session.shape(table)
        if shape is None:
            raise AdapterError(
                f'There is no table "{table}" in schema "{self.session.schema}". {suggest(table, self.list_tables())}',
                ErrorCode.NOT_FOUND,
                context={"table": table},
            )
        if shape.schema.equals(pa.schema([])):
            raise invalid_config(f'Table "{table}" has no columns.')
        return shape
