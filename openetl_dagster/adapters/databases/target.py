"""Any SQL database as a target: what it holds, and how a load begins."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Generic

import pyarrow as pa

from openetl_dagster.adapters.databases.source import SessionT, SqlConfigT, SqlSource
from openetl_dagster.config.filters import Filter, conditions
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Source
from openetl_dagster.core.state import TableState
from openetl_dagster.core.target import Checksums, Load, TableStatus, Target
from openetl_dagster.sql import checksums
from openetl_dagster.sql.stage import SqlStage, plan_table
from openetl_dagster.sql.state import SqlStateStore
from openetl_dagster.types.columns import family, find_column


class SqlTarget(Target[SqlConfigT], Generic[SqlConfigT, SessionT]):
    @abstractmethod
    def connect(self) -> SessionT: ...

    @cached_property
    def session(self) -> SessionT:
        session = self.connect()
        self.resources.callback(session.close)
        return session

    def identity(self, table: str) -> str:
        return self.session.identity(table)

    def status(self, table: str) -> TableStatus:
        session = self.session
        if (shape := session.shape(table)) is None:
            return TableStatus(exists=False)
        states = SqlStateStore(session, table).states()
        follows = any(state.progress for state in states.values())
        lacks_rows = follows and not session.rows(f"SELECT 1 FROM {session.relation(table)} LIMIT 1")
        written = (name for state in states.values() for name in state.columns)
        lost = tuple(name for name in written if not find_column(shape.schema.names, session.fit_name(name)))
        return TableStatus(True, states, lacks_rows, lambda: shape.schema, lost_columns=lost)

    def begin(self, load: Load) -> SqlStage:
        return SqlStage(self.session, load, self.connect)

    def save_states(self, table: str, states: dict[str, TableState]) -> None:
        self.session.execute("BEGIN")
        SqlStateStore(self.session, table).save_states(states)
        self.session.execute("COMMIT")

    def checkpoint(self, table: str, pipeline: str) -> str | None:
        return SqlStateStore(self.session, table).checkpoint(pipeline)

    def discard_stage(self, table: str, pipeline: str) -> None:
        SqlStateStore(self.session, table).discard_stage(pipeline)

    def rejects(self, table: str, pipeline: str) -> Mapping[str, str]:
        return SqlStateStore(self.session, table).rejects(pipeline)

    def preview(self, load: Load) -> list[str]:
        session, relation = self.session, self.session.relation(load.table)
        existing = session.shape(load.table)
        columns = plan_table(session, load, existing)
        if existing:
            added = [f"ALTER TABLE {relation} ADD COLUMN {session.definition(field)}" for field in columns.added]
            widened = [(session.quote(field.name), session.type_sql(field)) for field in columns.widened]
            return added + [f"ALTER TABLE {relation} ALTER COLUMN {name} TYPE {type_}" for name, type_ in widened]
        keys = load.renamed(pa.schema(columns.fields)).table_key
        parts = [*map(session.definition, columns.fields), *([f"PRIMARY KEY ({session.names(keys)})"] if keys else [])]
        return [f"CREATE TABLE {relation} ({', '.join(parts)})"]

    def column_name(self, name: str) -> str:
        return self.session.fit_name(name)

    def compare_checksums(self, load: Load, source: Source[Any], query: Query, held: Filter | None) -> Checksums | None:
        session, shape = self.session, self.session.shape(load.table)
        if not (isinstance(source, SqlSource) and type(source.session) is type(session) and shape):
            return None
        given, keys = source.describe(query.table).schema, load.keys if load.table_key else ()
        compared = [] if keys and load.on_conflict == "ignore" else load.tracked_columns
        names = [*keys, *compared]
        stored = {field.name: field for field in shape.schema}
        if not {*names, *(one.field for one in conditions(held))} <= stored.keys():
            return None
        # Values of other types are spelled in other ways, so the sums would differ in any case.
        if any(
            len({family(stored[name].type), family(given.field(name).type)} - {"null", "text"}) > 1 for name in names
        ):
            return None
        if keys and family(stored[keys[0]].type) != family(given.field(keys[0]).type):
            return None
        ours = f"FROM {source.relation(query.table)} WHERE {source.session.where(query.filter, given)}"
        theirs = f"FROM {session.relation(load.table)} WHERE {session.where(held, shape.schema)}"
        return checksums.compare(
            checksums.Rows(source.session, ours, [given.field(name) for name in names]),
            checksums.Rows(session, theirs, [stored[name] for name in names]),
            is_keyed=bool(keys),
        )

    def repeated_keys(self, table: str, keys: list[str]) -> int:
        session, shape = self.session, self.session.shape(table)
        assert shape is not None
        names = [find_column(shape.schema.names, session.fit_name(key)) or key for key in keys]
        if shape.primary_key and set(shape.primary_key) <= set(names) and session.key_holds(table, shape):
            return 0
        known = {field.name: session.exact(session.quote(field.name), field) for field in shape.schema}
        values = ", ".join(known.get(name) or session.quote(name) for name in names)
        repeats = f"SELECT 1 FROM {session.relation(table)} GROUP BY {values} HAVING count(*) > 1"
        return int(session.scalar(f"SELECT count(*) FROM ({repeats}) AS repeats"))
