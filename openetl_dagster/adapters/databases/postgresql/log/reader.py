"""Finds the changed rows of one table in its pipeline's slot, and reads them."""

from collections.abc import Iterator
from contextlib import closing
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from openetl_dagster.adapters.databases.log import KeyedLog
from openetl_dagster.adapters.databases.postgresql import decoding
from openetl_dagster.adapters.databases.postgresql.log import tables
from openetl_dagster.adapters.databases.postgresql.log.decoding import Pass, Survey, Witness, visibility
from openetl_dagster.adapters.databases.postgresql.log.pgoutput import Attribute, Messages
from openetl_dagster.adapters.databases.postgresql.log.slot import Slot, lsn_text
from openetl_dagster.adapters.databases.postgresql.types import PgType
from openetl_dagster.config.pipeline import SourceConnector
from openetl_dagster.core.errors import AdapterError, ErrorCode
from openetl_dagster.core.log import Mark, lost
from openetl_dagster.core.reading import build_query
from openetl_dagster.core.selection import fingerprint
from openetl_dagster.core.source import Batches, Query
from openetl_dagster.core.types import encode_schema, family

if TYPE_CHECKING:
    from openetl_dagster.adapters.databases.postgresql.source import PostgresSource

# After this much log a sensor syncs even a quiet table, which would otherwise hold the slot back for ever.
_NUDGE_BYTES = 2**28


class Place(BaseModel):
    server: str
    slot: str
    member: str
    # Every transaction that commits before this is in the target.
    lsn: int = 0
    witness: Witness | None = None
    # Rows change without a word in the log when one of the next two does.
    columns: str
    storage: dict[int, str]
    # Arrays that travel as text.
    irregular: list[str] = []


class PostgresLog(KeyedLog):
    source: "PostgresSource"
    keys_at_once = 2**17

    def __init__(self, source: "PostgresSource", table: str) -> None:
        super().__init__(source, table)
        self.session = source.session
        self.slot = source.resources.enter_context(closing(Slot(source.connection, source.follower)))

    def server_problems(self) -> Iterator[str]:
        return tables.server_problems(self.session, self.slot.name)

    def table_problems(self) -> Iterator[str]:
        return tables.table_problems(self.session, self.table, self.followed_key(), self.slot.name)

    def place(self, mark: Mark) -> str:
        return lsn_text(mark["lsn"])

    def catch_up(self, since: Mark | None, *, dry_run: bool) -> Mark:
        slot, before = self.slot, Place.model_validate(since) if since else None
        oids = [piece.oid for piece in tables.pieces(self.session, self.table)]
        if before and slot.members().get(oids[0], ("",))[0] != before.member:
            if before.server != slot.server or slot.confirmed() is None:
                self._start_of(before)
            self.reread("it is a new table, or was not in the publication all the time")
            before = None
        if before is None and not dry_run:
            slot.join(oids)
        self.source.pin(self.table)
        self.start()
        pieces = tables.pieces(self.session, self.table)
        now = self._place(pieces)
        if before and now.columns != before.columns:
            self.reread("its columns have changed")
        if before and not before.storage.items() <= now.storage.items():
            self.reread("it was truncated or rewritten, or has lost a partition")
        if before or not dry_run:
            with slot.held():
                self._read(before, now, dry_run=dry_run)
        for piece in pieces:
            if before and not self.is_whole and piece.kind == "r" and piece.oid not in before.storage:
                self._take_partition(piece)
        now.irregular = self.source.irregular = self._irregular_arrays(before)
        return now.model_dump(mode="json")

    def lookup(self, query: Query, keys: pa.RecordBatch) -> Batches:
        return self.source.scan(query, self._among(keys))

    def absent(self, keys: pa.RecordBatch) -> Batches:
        session, schema = self.session, self.key_schema()
        same = " AND ".join(f"{ours} = {theirs}" for ours, theirs in self._pairs(keys, "t."))
        columns = ", ".join(f"{self._cast(n, field)} AS {session.quote(field.name)}" for n, field in enumerate(schema))
        gone = (
            f"(SELECT {columns} FROM {self._listed(keys)} "
            f"WHERE NOT EXISTS (SELECT FROM {session.relation(self.table)} AS t WHERE {same})) AS gone"
        )
        select = session.select(self.key_query(), schema, gone, [decoding.expression(session, f) for f in schema])
        return decoding.fetch(session, self.source.snapshot_id, select, schema)

    def lag(self, mark: Mark) -> int:
        return max(self.slot.end(flush=False) - self._start_of(Place.model_validate(mark)), 0)

    def probe(self) -> str:
        slot, self.key = self.slot, self.followed_key()
        pieces = tables.pieces(self.session, self.table)
        now, end, survey = self._place(pieces), slot.end(flush=False), Survey()
        # A sensor does not know the target, and so takes the slot that this project has notes about.
        names = slot.holding(pieces[0].oid)
        for name in [*names, *names[:1]]:
            slot.name = name
            if slot.notes():
                break
        with slot.held():
            if slot.confirmed() is not None:
                survey = self._survey()
                # The tables of one tick share one pass.
                if pieces[0].oid in survey.probed or not survey.probed:
                    found = self._decode(Pass(0, end, lambda ids: np.ones(len(ids), bool)), [])
                    survey = Survey(latest=survey.latest | found.latest)
                survey.probed.append(pieces[0].oid)
                slot.note({"survey": survey.model_dump_json()})
        latest = max(survey.latest.get(oid, 0) for oid in now.storage)
        return repr((latest, end // _NUDGE_BYTES, now.columns, now.storage))

    def acknowledge(self, mark: Mark) -> None:
        self.slot.name = mark["slot"]
        self.slot.acknowledge(mark["member"], mark["lsn"])

    def release(self) -> None:
        self.slot.release(self.table)

    def _place(self, pieces: list[tables.Piece]) -> Place:
        self._attributes = tables.attributes(self.session, pieces[0].oid)
        schema = self.source.describe(self.table).schema
        return Place(
            server=self.slot.server,
            slot=self.slot.name,
            member=self.slot.members().get(pieces[0].oid, ("",))[0],
            columns=fingerprint(encode_schema(schema), self._attributes, self.key),
            storage={piece.oid: piece.storage for piece in pieces},
        )

    def _start_of(self, before: Place | None) -> int:
        """Where the slot starts, if it has all that came after `before`."""
        confirmed = self.slot.confirmed()
        if before and before.server != self.slot.server:
            raise lost("This is not the server or database that was synced last")
        if confirmed is None:
            raise lost(f"The replication slot {self.slot.name} is gone, or the server has given up its log")
        if before and confirmed > before.lsn:
            raise lost(f"The replication slot {self.slot.name} is new, or someone else has moved it on")
        return confirmed

    def _read(self, before: Place | None, now: Place, *, dry_run: bool) -> None:
        confirmed, run, oids = self._start_of(before), self.follower.run, list(now.storage)
        survey = Survey() if dry_run else self._survey()
        is_surveyed = run and survey.run == run and not self.is_whole
        if before and is_surveyed and all(survey.latest.get(oid, 0) < before.lsn for oid in oids):
            now.lsn, now.witness = max(survey.resume, before.lsn), survey.witness or before.witness
            return
        sees, end = visibility(self.session.scalar("SELECT txid_current_snapshot()")), self.slot.end(flush=not dry_run)
        witness = before.witness if before else None
        found = Pass(before.lsn if before else 0, end, sees, witness if witness and witness[0] >= confirmed else None)
        try:
            self._decode(found, [] if self.is_whole else oids)
        except AdapterError as error:
            if not self.slot.is_stale(error):
                raise
            if before:
                raise lost(f"The publication {self.slot.name} was dropped for a time") from None
            self.slot.drop()
            raise AdapterError("The slot was older than its publication.", ErrorCode.UNKNOWN, retryable=True) from None
        if before and (found.expected or (end < before.lsn and not dry_run)):
            raise lost("The server was restored to a time before the last sync")
        now.lsn, now.witness = found.resume, found.witness or witness
        if not dry_run:
            survey = Survey(run=run, resume=found.resume, witness=found.witness, latest=survey.latest | found.latest)
            self.slot.note({"survey": survey.model_dump_json()})

    def _survey(self) -> Survey:
        text = self.slot.notes().get("survey")
        return Survey.parse(text, "The note about the slot") if text else Survey()

    def _decode(self, found: Pass, oids: list[int]) -> Pass:
        for messages in self.slot.peek(found.resume, oids):
            for columns, numbers in found.changes(messages, oids):
                if not self.is_whole:
                    self._take(messages, columns, numbers)
        return found

    def _take(self, messages: Messages, columns: list[Attribute], numbers: np.ndarray) -> None:
        wanted = [Attribute(name, self._attributes[name][1], identifies=True) for name in self.key]
        if not wanted or not set(wanted) <= set(columns):
            return self.reread("the log has no key for its changes")
        keys = messages.keys(numbers, len(columns), list(map(columns.index, wanted)))
        same = reduce(pc.and_, map(pc.equal, keys.old, keys.new)).fill_null(False).to_numpy(zero_copy_only=False)
        new = pa.record_batch(keys.new, self.key).filter(keys.has_new)
        old = pa.record_batch(keys.old, self.key).filter(keys.has_old & ~same)
        self.touch(self._spelled(new))
        return self.vacate(self._spelled(old))

    def _take_partition(self, piece: tables.Piece) -> None:
        """One that is attached brings rows that the log has not seen."""
        if not self.key:
            return self.reread("it has a new partition")
        texts_of = (f"CASE WHEN num_nulls({n}) = 0 THEN concat({n}) END" for n in map(self.session.quote, self.key))
        select = f"SELECT {', '.join(texts_of)} FROM {piece.relation}"
        texts = pa.schema(dict.fromkeys(self.key, pa.string()))
        for batch in decoding.fetch(self.session, self.source.snapshot_id, select, texts):
            self.touch(self._spelled(batch))
        return None

    def _irregular_arrays(self, before: Place | None) -> list[str]:
        """Once one row makes a column text, it is text in all syncs."""
        connector, schema = self.source.connection.connector, self.source.describe(self.table).schema
        assert isinstance(connector, SourceConnector)
        query = build_query(connector, self.table, schema, self.keys_at_once)
        if before and not self.is_whole:
            plain = schema
            for name in before.irregular:
                plain = plain.remove(plain.get_field_index(name))
            has_arrays = any(family(field.type) == "list" for field in plain)
            chunks = self._touched.rows(self.key, self.keys_at_once) if has_arrays else ()
            if not any(self.source.irregular_arrays(query, plain, self._among(keys)) for keys in chunks):
                return before.irregular
            self.reread("an array has more dimensions than before")
        return self.source.irregular_arrays(query, schema)

    def _spelled(self, texts: pa.RecordBatch) -> pa.RecordBatch:
        """Integers are quicker to compare. All else stays in the server's own text."""
        types = {
            field.name: pa.int64() if family(field.type) == "integer" else pa.string() for field in self.key_schema()
        }
        return texts.cast(pa.schema(types))

    def _among(self, keys: pa.RecordBatch) -> str:
        if keys.schema.types == [pa.int64()]:
            return f"{self.session.quote(self.key[0])} = ANY ({self._array(keys[0])})"
        ours, theirs = (", ".join(side) for side in zip(*self._pairs(keys), strict=True))
        return f"({ours}) IN (SELECT {theirs} FROM {self._listed(keys)})"

    def _pairs(self, keys: pa.RecordBatch, alias: str = "") -> Iterator[tuple[str, str]]:
        """The first test of a column can use an index. The second tells 1.0 from 1.00, and `a` from `A`."""
        for number, field in enumerate(self.key_schema()):
            name = alias + self.session.quote(field.name)
            yield name, self._cast(number, field)
            if keys[number].type != pa.int64():
                yield f'concat({name}) COLLATE "C"', f"_openetl_keys.k{number}"

    def _cast(self, number: int, field: pa.Field) -> str:
        return f"_openetl_keys.k{number}::{self.session.catalog.sql(PgType.of(field).base)}"

    def _listed(self, keys: pa.RecordBatch) -> str:
        names = ", ".join(f"k{number}" for number in range(keys.num_columns))
        return f"unnest({', '.join(map(self._array, keys.columns))}) AS _openetl_keys ({names})"

    def _array(self, values: pa.Array) -> str:
        is_text = values.type != pa.int64()
        texts = pc.replace_substring_regex(values, r'["\\]', r"\\\0") if is_text else values.cast(pa.string())
        items = '"' + '","'.join(texts.to_pylist()) + '"'
        return f"{self.session.literal('{' + items + '}')}::{'text' if is_text else 'bigint'}[]"
