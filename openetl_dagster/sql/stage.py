"""One load into a SQL database. Rows go to a stage table; one transaction then publishes them with the state."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import pyarrow as pa

from openetl_dagster.core.query import RawRows
from openetl_dagster.core.source import TableSchema
from openetl_dagster.core.staging.evolution import ColumnPlan, plan_columns
from openetl_dagster.core.state import BOOKKEEPING, VALID_FROM, VALID_TO, TableState
from openetl_dagster.core.target import Load, Outcome, Stage
from openetl_dagster.sql.merge import MergeSql
from openetl_dagster.sql.refused_rows import refused_rows
from openetl_dagster.sql.state import SqlStateStore
from openetl_dagster.sql.writer import Lifetime, Session
from openetl_dagster.types.bad_rows import is_about_rows, sift
from openetl_dagster.types.columns import find_column, select_fields, type_name
from openetl_dagster.types.errors import AdapterError, ErrorCode

PART = f"{BOOKKEEPING}part"


class SqlStage(Stage):
    keeps_old_rows = True

    def __init__(self, session: Session, load: Load, connect: Callable[[], Session]) -> None:
        self._connect = connect
        self.session, self.incoming, self.books = session, load.schema, SqlStateStore(session, load.table)
        self.existing = session.shape(load.table)
        self.columns = plan_table(session, load, self.existing)
        self.schema = pa.schema(self.columns.fields)
        self._refuse_name_clash()
        self.load = load.renamed(self.schema)
        self._staged, self._is_resumed = 0, False
        self._extra = {PART: "integer"} if load.resumable else {}
        if ((load.mode == "upsert" and not load.unique) or load.refuse) and session.arrival_type:
            self._extra[session.arrival] = session.arrival_type
        session.prepare(load, self.columns.fields, self.books.definitions(load))
        session.execute("BEGIN")
        self.stage = self._open_stage()
        self.publication = MergeSql(session, self.load, self.stage)

    def write(self, batches: Iterable[pa.RecordBatch]) -> None:
        if self.load.refuse is None:
            self._staged += self.session.insert(self.stage, self.schema, batches)
            return
        with self._between_transactions(not self.session.has_savepoints):
            for batch in batches:
                self._staged += sum(sift(batch, self._try_insert, self.load.refuse))

    def write_raw(self, rows: RawRows) -> bool:
        count = self.session.insert_raw(self.stage, self.incoming, self.schema, rows)
        self._staged += count or 0
        return count is not None

    def takes_raw_in_parallel(self, rows: RawRows) -> bool:
        return self.session.shares_stages and self.session.takes_raw(self.incoming, self.schema, rows)

    @contextmanager
    def writers(self, count: int) -> Iterator[list[Callable[[RawRows], None]]]:
        counts: list[int] = []

        def write(session: Session, rows: RawRows) -> None:
            counts.append(session.insert_raw(self.stage, self.incoming, self.schema, rows) or 0)

        self._commit_and_go_on()
        with ExitStack() as stack:
            sessions = [stack.enter_context(closing(self._connect())) for _ in range(count)]
            for session in sessions:
                # Each holds on to this very table, which a later run could otherwise replace with one of its name.
                session.execute("BEGIN")
                session.rows(f"SELECT 1 FROM {self.stage} LIMIT 0")
            yield [partial(write, session) for session in sessions]
            for session in sessions:
                session.execute("COMMIT")
        self._staged += sum(counts)

    def write_departed(self, keys: Iterable[pa.RecordBatch]) -> None:
        self.publication.departed = self._fill("departed", self.load.departure_columns, keys)

    def write_survivors(self, keys: Iterable[pa.RecordBatch]) -> None:
        self.publication.survivors = self._fill("survivors", self.load.keys, keys)

    def staged_parts(self) -> dict[int, int]:
        parts = dict(self.session.rows(f"SELECT {PART}, count(*) FROM {self.stage} GROUP BY 1"))
        self._staged = sum(parts.values())
        return parts

    def keep_parts(self, numbers: Collection[int]) -> None:
        kept = ", ".join(f"{number:d}" for number in (-1, *numbers))
        self._staged -= self.session.execute(f"DELETE FROM {self.stage} WHERE {PART} NOT IN ({kept})")
        self._is_resumed = bool(numbers)
        self._commit_and_go_on()

    def start_part(self, number: int) -> None:
        # As a default, since undecoded rows cannot be given another column.
        self.session.set_default(self.stage, PART, number)

    def save_part(self, checkpoint: str | None) -> None:
        self.books.save_checkpoint(self.load.pipeline, checkpoint)
        self._commit_and_go_on()

    def publish(self, state: TableState) -> Outcome:
        restamps = self.load.history and self._is_resumed
        if self.load.end_column and (self.existing or restamps):
            self.publication.ending = self._fill("ending", (self.load.end_column,), [self.load.ending()])
        if restamps:
            # The parts that were kept hold the time of a run that never committed.
            start, end = map(self.session.quote, (VALID_FROM, VALID_TO))
            self.session.execute(f"UPDATE {self.stage} SET {start} = (SELECT {end} FROM {self.publication.ending})")
            self._commit_and_go_on()
        if self.load.refuse and self.existing:
            self._commit_and_go_on()
            try:
                return self._publish(state)
            except AdapterError as error:
                if not is_about_rows(error) or not self._remove_refused_rows():
                    raise
        return self._publish(state)

    def _publish(self, state: TableState) -> Outcome:
        session, table, publication = self.session, self.load.table, self.publication
        session.start_publishing(table if self.existing else None)
        others = (
            {id_: self._after_adding_columns(one) for id_, one in self.books.states().items()} if self.existing else {}
        )
        if self.existing is None:
            publication.create(self._staged, list(self._extra))
        else:
            self._alter(table)
            publication.merge(self.existing.primary_key)
            if publication.keys and self.load.rekeys and self.existing.primary_key:
                session.add_key(table, list(self.load.table_key) or publication.keys)
        self.books.save_states({**others, state.pipeline: state})
        self.books.discard_stage(state.pipeline)
        if (rejects := self.load.rejects()) is not None:
            self.books.save_rejects(state.pipeline, rejects)
        shape = session.shape(table)
        assert shape is not None
        total = session.count(table) if self.existing else publication.loaded
        session.finish_publishing()
        return Outcome(publication.loaded, publication.deleted, total, shape.schema, tuple(self.columns.changes))

    def _after_adding_columns(self, state: TableState) -> TableState:
        """A pipeline that wrote a column which is now added again must read its rows again, to fill it."""
        added = [field.name for field in self.columns.added]
        if not (state.progress and any(find_column(added, self.session.fit_name(name)) for name in state.columns)):
            return state
        return state.model_copy(update={"progress": state.progress.model_copy(update={"fingerprint": ""})})

    def _alter(self, table: str) -> None:
        if self.load.rekeys and self.existing and self.existing.primary_key:
            self.session.drop_key(table)
        for field in self.columns.added:
            self.session.add_column(table, field)
        if self.columns.widened:
            self.session.widen(table, self.columns.widened)

    def _try_insert(self, batch: pa.RecordBatch) -> int:
        with self.session.attempt():
            return self.session.insert(self.stage, self.schema, [batch])

    def _remove_refused_rows(self) -> bool:
        """After a failed publication: hands over the rows that the table's constraints refuse, as text."""
        assert self.load.refuse is not None and self.existing is not None
        session, publication = self.session, self.publication
        session.rollback()
        publication.deleted = 0
        publication.settle_keys()
        refused = list(refused_rows(publication, self.existing.primary_key, self._alter))
        session.execute("BEGIN")
        texts = ", ".join(map(session.as_text, self.schema))
        for number, error in refused:
            row = f"{self.stage} WHERE {session.arrival} = {number:d}"
            values = [pa.array([value], pa.string()) for value in session.rows(f"SELECT {texts} FROM {row}")[0]]
            self.load.refuse(pa.record_batch(values, self.incoming.names), error)
            session.execute(f"DELETE FROM {row}")
        return bool(refused)

    @contextmanager
    def _between_transactions(self, needed: bool) -> Iterator[None]:
        if needed:
            self.session.execute("COMMIT")
        yield
        if needed:
            self.session.execute("BEGIN")

    def _open_stage(self) -> str:
        # A new table is its stage, renamed.
        lasts = self.load.resumable or (self.load.parallel and self.session.shares_stages)
        lifetime: Lifetime = "table" if self.existing is None else "load" if lasts else "session"
        if not lasts:
            return self._create("stage", self.schema, self._extra, lifetime)
        name = self.books.work_table("parts", self.load.pipeline)
        if left := self.session.shape(name):
            columns = [(field.name, type_name(field)) for field in left.schema]
            same = columns[: len(self.schema)] == [(field.name, type_name(field)) for field in self.schema]
            if self.load.resumable and same and left.schema.names[len(self.schema) :] == list(self._extra):
                return self.session.relation(name)
            self.books.discard_stage(self.load.pipeline)
        return self._create("parts", self.schema, self._extra, lifetime)

    def _fill(self, role: str, names: tuple[str, ...], batches: Iterable[pa.RecordBatch]) -> str:
        schema = select_fields(self.schema, names)
        relation = self._create(role, schema, {}, "session")
        self.session.insert(relation, schema, batches)
        return relation

    def _create(self, role: str, schema: pa.Schema, extra: dict[str, str], lifetime: Lifetime) -> str:
        columns = ", ".join(
            [*map(self.session.definition, schema), *(f"{name} {type_}" for name, type_ in extra.items())]
        )
        return self.session.create_stage(self.books.work_table(role, self.load.pipeline), columns, lifetime)

    def _commit_and_go_on(self) -> None:
        self.session.execute("COMMIT")
        self.session.execute("BEGIN")

    def _refuse_name_clash(self) -> None:
        seen: dict[str, str] = {}
        for incoming, name in zip(self.incoming.names, self.schema.names, strict=True):
            if not name:
                message = "A column has no name. Rename it, or leave it out with source.fields."
                raise AdapterError(message, ErrorCode.VALIDATION_FAILED)
            other = seen.setdefault(self.session.fold_column(name), incoming)
            if other != incoming:
                raise AdapterError(
                    f'The columns "{other}" and "{incoming}" would be one column in this target. '
                    "Rename one of them, or leave it out with source.fields.",
                    ErrorCode.VALIDATION_FAILED,
                )


def plan_table(session: Session, load: Load, existing: TableSchema | None) -> ColumnPlan:
    def is_blank(name: str) -> bool:
        filled = f"{session.relation(load.table)} WHERE {session.quote(name)} IS NOT NULL"
        return not session.rows(f"SELECT 1 FROM {filled} LIMIT 1")

    return plan_columns(load, existing and existing.schema, session.storing(load, existing), is_blank)
