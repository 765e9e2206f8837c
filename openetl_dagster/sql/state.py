"""The tables in which a SQL target keeps states, checkpoints and rejects."""

from collections.abc import Mapping

import pyarrow as pa

from openetl_dagster.core.load import Load
from openetl_dagster.core.staging.reject_storage import fetch_in_pieces, in_pieces
from openetl_dagster.core.state import BOOKKEEPING, TableState, short_hash
from openetl_dagster.core.target import StateStore
from openetl_dagster.sql.writer import SqlWriter

STATES = f"{BOOKKEEPING}state"
CHECKPOINTS = f"{BOOKKEEPING}checkpoints"
REJECTS = f"{BOOKKEEPING}rejects"


class SqlStateStore(StateStore):
    def __init__(self, session: SqlWriter, table: str) -> None:
        self.session, self.table = session, table
        self._name = session.literal(session.fold_name(table))

    def definitions(self, load: Load) -> dict[str, tuple[str, str]]:
        """The columns and key of each table that the load needs."""
        name, text = self.session.name_type, self.session.text_type
        about, key = f"table_name {name}, pipeline {name}", "table_name, pipeline"
        return {
            STATES: (f"{about}, incarnation {self.session.table_id_type} NOT NULL, state {text} NOT NULL", key),
            **({CHECKPOINTS: (f"{about}, checkpoint {text} NOT NULL", key)} if load.staging == "resumable" else {}),
            **({REJECTS: (f"{about}, id {name}, reject {text} NOT NULL", f"{key}, id")} if load.reject_rows else {}),
        }

    def work_table(self, role: str, pipeline: str) -> str:
        digest = short_hash(f"{pipeline}/{self.session.fold_name(self.table)}")
        return f"{BOOKKEEPING}{role}_{digest}"

    def states(self) -> dict[str, TableState]:
        session = self.session
        if session.known_schema(STATES) is None:
            return {}
        rows = session.rows(
            f"SELECT state FROM {session.relation(STATES)} WHERE table_name = {self._name} "
            f"AND incarnation = {session.table_id(self.table)}"
        )
        states = [TableState.parse(text, f"The state of {self.table} in {STATES}") for (text,) in rows]
        return {state.pipeline: state for state in states}

    def save_states(self, states: dict[str, TableState]) -> None:
        self.session.defer("BEGIN")
        self.write_states(states)
        self.session.execute("COMMIT")

    def write_states(self, states: dict[str, TableState]) -> None:
        """`save_states`, inside the caller's transaction."""
        session, text = self.session, self.session.literal
        relation, table_id = session.relation(STATES), session.table_id(self.table, create=True)
        session.defer(f"DELETE FROM {relation} WHERE table_name = {self._name}")
        for pipeline, state in states.items():
            values = [self._name, text(pipeline), table_id, text(state.model_dump_json())]
            session.defer(f"INSERT INTO {relation} VALUES ({', '.join(values)})")

    def checkpoint(self, pipeline: str) -> str | None:
        if self.session.known_schema(CHECKPOINTS) is None:
            return None
        rows = self.session.rows(f"SELECT checkpoint FROM {self._entries(CHECKPOINTS, pipeline)}")
        return rows[0][0] if rows else None

    def save_checkpoint(self, pipeline: str, checkpoint: str | None) -> None:
        session = self.session
        if session.known_schema(CHECKPOINTS) is None:
            return
        session.defer(f"DELETE FROM {self._entries(CHECKPOINTS, pipeline)}")
        if checkpoint:
            values = [self._name, session.literal(pipeline), session.literal(checkpoint)]
            session.defer(f"INSERT INTO {session.relation(CHECKPOINTS)} VALUES ({', '.join(values)})")

    def discard_stage(self, pipeline: str) -> None:
        for role in ("parts", "stage"):
            self.session.discard(self.work_table(role, pipeline))
        self.save_checkpoint(pipeline, None)

    def rejects(self, pipeline: str) -> Mapping[str, str]:
        if self.session.known_schema(REJECTS) is None:
            return {}
        session, entries = self.session, self._entries(REJECTS, pipeline)

        def fetch(ids: list[str]) -> dict[str, str]:
            listed = ", ".join(map(session.literal, ids))
            return dict(session.rows(f"SELECT id, reject FROM {entries} AND id IN ({listed})"))

        return fetch_in_pieces(session.rows(f"SELECT id, length(reject) FROM {entries}"), fetch)

    def write_rejects(self, pipeline: str, rejects: Mapping[str, str]) -> None:
        session, stored = self.session, self.session.known_schema(REJECTS)
        if stored is None:
            return
        session.defer(f"DELETE FROM {self._entries(REJECTS, pipeline)}")
        table = session.fold_name(self.table)

        def batch(piece: dict[str, str]) -> pa.RecordBatch:
            columns = [[table] * len(piece), [pipeline] * len(piece), list(piece), list(piece.values())]
            return pa.record_batch([pa.array(column, pa.string()) for column in columns], stored.columns.names)

        session.insert(session.relation(REJECTS), stored.columns, map(batch, in_pieces(rejects)))

    def _entries(self, table: str, pipeline: str) -> str:
        about = f"table_name = {self._name} AND pipeline = {self.session.literal(pipeline)}"
        return f"{self.session.relation(table)} WHERE {about}"
