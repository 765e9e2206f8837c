"""Writing to any SQL database. Rows go to a stage table; one transaction then publishes them with the state."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Generic

import pyarrow as pa

from openetl_dagster.adapters.databases.publish import Publication
from openetl_dagster.adapters.databases.session import Session
from openetl_dagster.adapters.databases.source import SessionT, SqlConfigT
from openetl_dagster.core.errors import AdapterError, ErrorCode
from openetl_dagster.core.evolution import plan_columns
from openetl_dagster.core.source import RawRows
from openetl_dagster.core.state import BOOKKEEPING, TableState
from openetl_dagster.core.target import Load, Outcome, Staging, TableStatus, Target
from openetl_dagster.core.types import select_fields

STATE_TABLE = f"{BOOKKEEPING}state"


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
        if session.shape(table) is None:
            return TableStatus(exists=False)
        if session.shape(STATE_TABLE) is None:
            return TableStatus(exists=True)
        rows = session.rows(
            f"SELECT state FROM {session.relation(STATE_TABLE)} WHERE {_about(session, table)} "
            f"AND incarnation = {session.incarnation(table)}"
        )
        states = [TableState.parse(text, f"The state of {table} in {STATE_TABLE}") for (text,) in rows]
        return TableStatus(True, {state.pipeline: state for state in states})

    def begin(self, load: Load) -> "SqlStaging":
        return SqlStaging(self.session, load)


class SqlStaging(Staging):
    def __init__(self, session: Session, load: Load) -> None:
        self.session, self.load = session, load
        self.existing = session.shape(load.table)
        self.columns = plan_columns(load, self.existing and self.existing.schema, session.stored)
        self.schema = pa.schema(self.columns.fields)
        self._refuse_name_clash()
        self._stored_load = load.renamed(self.schema)
        self._suffix = hashlib.sha256(f"{load.pipeline}/{load.table}".encode()).hexdigest()[:16]
        self._staged = 0
        self._departed: str | None = None
        session.prepare(load, self.columns.fields, STATE_TABLE)
        session.execute("BEGIN")
        self._numbered = load.mode == "upsert" and not load.unique and session.arrival_type is not None
        extra = [f"{session.arrival} {session.arrival_type}"] if self._numbered else []
        # A new table is its stage, renamed.
        self.stage = self._create("stage", self.schema, extra, temporary=self.existing is not None)

    def write(self, batches: Iterable[pa.RecordBatch]) -> None:
        self._staged += self.session.insert(self.stage, self.schema, batches)

    def write_raw(self, rows: RawRows) -> bool:
        count = self.session.insert_raw(self.stage, self.load.schema, self.schema, rows)
        self._staged += count or 0
        return count is not None

    def write_departed(self, keys: Iterable[pa.RecordBatch]) -> None:
        stored = select_fields(self.schema, self._stored_load.keys)
        self._departed = self._create("departed", stored, [], temporary=True)
        self.session.insert(self._departed, stored, keys)

    def publish(self, state: TableState) -> Outcome:
        session, table = self.session, self.load.table
        publication = Publication(session, self._stored_load, self.stage)
        if self.existing is None:
            publication.create(self._staged, numbered=self._numbered)
        else:
            for field in self.columns.added:
                session.execute(f"ALTER TABLE {session.relation(table)} ADD COLUMN {self._definition(field)}")
            if self.columns.widened:
                session.widen(table, self.columns.widened)
            publication.merge(self.existing.primary_key, self._departed)
        self._save(state)
        shape = session.shape(table)
        assert shape is not None
        total = session.count(table) if self.existing else publication.loaded
        session.execute("COMMIT")
        return Outcome(publication.loaded, publication.deleted, total, shape.schema, tuple(self.columns.changes))

    def _create(self, role: str, schema: pa.Schema, extra: list[str], *, temporary: bool) -> str:
        columns = ", ".join([*map(self._definition, schema), *extra])
        return self.session.create_stage(f"{BOOKKEEPING}{role}_{self._suffix}", columns, temporary=temporary)

    def _definition(self, field: pa.Field) -> str:
        return f"{self.session.quote(field.name)} {self.session.type_sql(field)}"

    def _save(self, state: TableState) -> None:
        session, table, text = self.session, self.load.table, self.session.literal
        states, incarnation = session.relation(STATE_TABLE), session.incarnation(table, create=True)
        session.execute(
            f"DELETE FROM {states} WHERE {_about(session, table)} "
            f"AND (pipeline = {text(state.pipeline)} OR incarnation <> {incarnation})"
        )
        values = [text(session.fold_name(table)), text(state.pipeline), incarnation, text(state.model_dump_json())]
        session.execute(f"INSERT INTO {states} (table_name, pipeline, incarnation, state) VALUES ({', '.join(values)})")

    def _refuse_name_clash(self) -> None:
        seen: dict[str, str] = {}
        for incoming, name in zip(self.load.schema.names, self.schema.names, strict=True):
            other = seen.setdefault(self.session.fold_name(name), incoming)
            if other != incoming:
                raise AdapterError(
                    f'The columns "{other}" and "{incoming}" would be one column in this target. '
                    "Rename one of them, or leave it out with source.fields.",
                    ErrorCode.VALIDATION_FAILED,
                )


def _about(session: Session, table: str) -> str:
    return f"table_name = {session.literal(session.fold_name(table))}"
