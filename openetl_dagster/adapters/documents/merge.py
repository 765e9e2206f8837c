"""Works out what a load must create, update and delete in a document store, before anything is written.

The shared SQL merge decides. It gets only a summary of each document: its key, its version and a digest of its values.
So no value passes through DuckDB's types. The documents themselves wait on disk.
"""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.adapters.documents.codec import Document
from openetl_dagster.adapters.documents.inference import ID
from openetl_dagster.adapters.documents.scratch import chunks, rank, scratch, token
from openetl_dagster.adapters.documents.store import Action, Column, Scan, Store
from openetl_dagster.config.filters import Condition, SortKey, conditions
from openetl_dagster.core.load import STAMP, Append, Load, Merge, RowKey
from openetl_dagster.core.state import BOOKKEEPING, VALID_FROM, VALID_TO
from openetl_dagster.sql.duckdb.filtering import row_mask
from openetl_dagster.types.columns import select_fields

_TABLES = """
CREATE TABLE staged (document BLOB, key TEXT, digest TEXT);
CREATE TABLE deleted_keys (document BLOB);
CREATE TABLE stored (document BLOB, id TEXT UNIQUE, in_scope INT, is_kept INT DEFAULT 0);
CREATE TABLE open_versions (place INT, key TEXT, rank TEXT);
CREATE TABLE copies (digest TEXT PRIMARY KEY, count INT) WITHOUT ROWID;
CREATE TABLE deletes (document BLOB, id TEXT UNIQUE);
CREATE TABLE writes (document BLOB, id TEXT UNIQUE, kind TEXT, changed TEXT);
CREATE TABLE endings (document BLOB, id TEXT UNIQUE, key TEXT);
CREATE INDEX endings_by_key ON endings (key);
"""
# A summary's columns, besides the key. A place is a row's number in `staged` or in `stored`.
_PARENT, _VERSION, _DIGEST, _IN_SCOPE, _STAGED, _STORED, _STORED_DIGEST, _HAD_ENDED = (
    f"{BOOKKEEPING}{name}"
    for name in ("parent", "version", "values", "in_scope", "staged", "stored", "stored_digest", "had_ended")
)


class DocumentMerge:
    """`load` is in the table's own names and types."""

    def __init__(self, store: Store, load: Load, refuse: Callable[[Document, str], None]) -> None:
        # Imported here, since a plain replace needs no DuckDB.
        from openetl_dagster.sql.local_merge import LocalMerge

        self._store, self._codec, self._load, self._refuse = store, store.codec, load, refuse
        self._keys = () if load.mode == "append" else load.key.columns
        # The summary's key has the names of the real one, since errors name it.
        self._key_name = ", ".join(self._keys) or "key"
        self._compared = (
            load.tracked_columns if load.end_column else getattr(load, "update_fields", ()) or load.schema.names
        )
        self._summary = self._summary_load()
        own = [(_STORED, pa.int64()), (_STORED_DIGEST, pa.string()), (_HAD_ENDED, pa.bool_())]
        self._stored_schema = pa.schema([*self._summary.schema, *own])
        self._disk, self._sql = scratch(_TABLES), LocalMerge(self._summary, self._stored_schema)
        # How many rows end in place of being deleted.
        self.ended = 0

    def close(self) -> None:
        self._sql.close()
        self._disk.close()

    def stage(
        self, rows: Iterable[list[Document]], deleted: Iterable[list[Document]], live: Iterable[list[Document]]
    ) -> None:
        key, places = self._summary.key, itertools.count(1)

        def staged(page: list[Document]) -> pa.RecordBatch:
            summaries = [self._summarize(document) | {_STAGED: next(places)} for document in page]
            saved = (
                (self._codec.dump(one), its[self._key_name], its[_DIGEST])
                for one, its in zip(page, summaries, strict=True)
            )
            self._disk.executemany("INSERT INTO staged VALUES (?, ?, ?)", saved)
            return pa.RecordBatch.from_pylist(summaries, self._summary.schema)

        def deleted_keys(page: list[Document]) -> pa.RecordBatch:
            self._disk.executemany("INSERT INTO deleted_keys VALUES (?)", ((self._codec.dump(one),) for one in page))
            return pa.RecordBatch.from_pylist(
                list(map(self._summarize, page)), select_fields(self._summary.schema, key.delete_columns)
            )

        live_keys = (pa.record_batch([pa.array(map(self._key, page), pa.string())], key.columns) for page in live)
        self._sql.add_staged(map(staged, rows), map(deleted_keys, deleted), live_keys)

    def newest_documents(self) -> Iterator[list[Document]]:
        """For a new table: the staged documents, with only the newest of each key."""
        self._sql.run()
        return self._new_documents()

    def plan(self, columns: Mapping[str, Column], generation: str, ending: Document, *, may_overlap: bool) -> None:
        """`generation` is the same for all tries of one load, and gives appended rows the same ids."""
        self._ending = ending
        self._fetch_stored(columns, may_overlap=may_overlap)
        if self._load.mode == "history":
            self._end_overlaps()
        self._sql.add_existing(
            map(self._stored_summaries, chunks(self._disk.execute("SELECT document, rowid, in_scope FROM stored")))
        )
        _, deleted = self._sql.run()
        self.ended = deleted if self._load.end_column else 0
        self._disk.execute("CREATE INDEX staged_by_key ON staged (key, digest)")
        for batch in self._sql.rows(Condition(field=_STORED, operator="IS NOT NULL")):
            self._settle(batch)
        self._disk.execute("INSERT INTO deletes SELECT document, id FROM stored WHERE NOT is_kept")
        for documents in self._new_documents():
            self._create(documents if self._keys else [self._with_id(one, generation) for one in documents])

    def deletes(self) -> Iterator[list[Action]]:
        for documents in self._documents("SELECT document FROM deletes"):
            yield [Action("delete", document) for document in documents]

    def writes(self) -> Iterator[list[Action]]:
        for chunk in chunks(self._disk.execute("SELECT document, kind, changed FROM writes ORDER BY rowid")):
            yield [Action(kind, self._codec.load(data), json.loads(changed)) for data, kind, changed in chunk]

    def endings(self) -> Iterator[list[Action]]:
        for documents in self._documents("SELECT document FROM endings"):
            yield [Action("update", document, list(self._ending)) for document in documents]

    def withdraw(self, document: Document) -> None:
        self._disk.execute("DELETE FROM writes WHERE id = ?", (self._id(document),))
        self.spare_earlier(document)

    def spare_earlier(self, refused: Document) -> None:
        """A version stays open if its successor cannot be written."""
        self._disk.execute("DELETE FROM endings WHERE key = ?", (self._key(refused),))

    def _summary_load(self) -> Load:
        load, stamps = self._load, [*([VALID_FROM] if self._load.mode == "history" else []), self._load.end_column]
        texts = [(name, pa.string()) for name in (self._key_name, _PARENT, _DIGEST)]
        fields = [*texts, (_VERSION, pa.binary()), (_IN_SCOPE, pa.bool_()), (_STAGED, pa.int64())]
        version = _VERSION if isinstance(load, Merge) and load.key.version else None
        load = replace(
            load,
            schema=pa.schema([*fields, *((name, STAMP) for name in stamps if name)]),
            key=RowKey((self._key_name,) if self._keys else (), load.key.is_unique, version, (_PARENT,)),
            where=load.where and Condition(field=_IN_SCOPE, operator="=", value=True),
            partitioning=None,
        )
        if isinstance(load, Append):
            return replace(load, skip_existing_by=(_DIGEST,) if load.skip_existing_by else (), newest=None)
        return replace(load, update_fields=(_DIGEST,)) if isinstance(load, Merge) else load

    def _summarize(self, document: Document) -> dict[str, Any]:
        key = self._load.key
        if not self._keys:
            return {self._key_name: None, _DIGEST: self._row_digest(document)}
        # In a history, a version that is older than a column lacks the field, which is as good as NULL.
        present = (name for name in self._compared if name in document and name != ID)
        values = {
            name: document[name] for name in present if document[name] is not None or self._load.mode != "history"
        }
        return {
            self._key_name: self._key(document),
            _PARENT: token(self._codec, document, key.deletes_by),
            _VERSION: rank(self._codec, document, self._summary.key.version and key.version).encode() or None,
            _DIGEST: hashlib.sha256(self._codec.dump(values)).hexdigest()[:32],
        }

    def _fetch_stored(self, columns: Mapping[str, Column], *, may_overlap: bool) -> None:
        """Copies to disk the table's documents that the load might touch."""
        load, store, codec = self._load, self._store, self._codec

        def keep(documents: Iterable[Document], *, in_scope: bool = False) -> None:
            rows = ((codec.dump(one), self._id(one), in_scope) for one in documents)
            self._disk.executemany(
                "INSERT INTO stored (document, id, in_scope) VALUES (?, ?, ?) "
                "ON CONFLICT DO UPDATE SET in_scope = excluded.in_scope",
                rows,
            )

        for table, keys in (("staged", self._keys), ("deleted_keys", load.key.deletes_by)) if self._keys else ():
            for page in self._documents(f"SELECT document FROM {table}"):
                keep(old for _, old in self._pairs(page, keys))
        if may_overlap and load.mode == "history":
            with closing(store.scan(Scan(load.table, {}))) as pages:
                keep(old for page in pages for old in page if self._is_live(old))
        skips = load.skip_existing_by if isinstance(load, Append) else ()
        if not (load.empties or skips or (isinstance(load, Merge) and load.deletes == "missing")):
            return
        schema = pa.schema(columns[name].field for name in dict.fromkeys(one.field for one in conditions(load.where)))
        mask = row_mask(load.where, schema) if load.where else None
        # A row that ends is written back whole.
        fields = None if load.end_column else list(dict.fromkeys((*self._keys, *skips, *schema.names)))
        with closing(store.scan(Scan(load.table, columns, load.where, fields))) as pages:
            for page in pages:
                keep(
                    itertools.compress(page, mask(codec.batch(page, schema)).to_pylist()) if mask else page,
                    in_scope=True,
                )

    def _end_overlaps(self) -> None:
        """A run that was killed may have left several versions of a row open. Each ends where the next starts."""
        stored = (
            (place, self._codec.load(data)) for place, data in self._disk.execute("SELECT rowid, document FROM stored")
        )
        versions = (
            (place, self._key(old), rank(self._codec, old, VALID_FROM)) for place, old in stored if self._is_live(old)
        )
        self._disk.executemany("INSERT INTO open_versions VALUES (?, ?, ?)", versions)
        paired = "SELECT place, lead(place) OVER (PARTITION BY key ORDER BY rank) AS later FROM open_versions"
        for place, later in self._disk.execute(f"SELECT * FROM ({paired}) WHERE later IS NOT NULL").fetchall():
            ended = self._at("stored", place) | {VALID_TO: self._at("stored", later)[VALID_FROM]}
            self._disk.execute("UPDATE stored SET document = ? WHERE rowid = ?", (self._codec.dump(ended), place))
            self._end(ended, None)

    def _stored_summaries(self, rows: list[Any]) -> pa.RecordBatch:
        summaries = []
        for data, place, in_scope in rows:
            summary, had_ended = self._summarize(old := self._codec.load(data)), not self._is_live(old)
            summary |= {
                _IN_SCOPE: bool(in_scope),
                _STORED: place,
                _STORED_DIGEST: summary[_DIGEST],
                _HAD_ENDED: had_ended,
            }
            # The merge asks only whether a row has ended, so any time will do.
            summaries.append(summary | ({str(self._load.end_column): 0} if had_ended else {}))
        return pa.RecordBatch.from_pylist(summaries, self._stored_schema)

    def _settle(self, kept: pa.RecordBatch) -> None:
        """Takes the summaries of stored documents as the merge has left them, and notes what it did to each."""
        self._disk.executemany("UPDATE stored SET is_kept = 1 WHERE rowid = ?", zip(kept[_STORED].to_pylist()))
        if not self._keys:
            for digest in kept[_DIGEST].to_pylist():
                self._count_copy(digest)
            return
        end = self._load.end_column
        has_ended = kept[end].is_valid() if end else kept[_HAD_ENDED]
        changed = pc.or_(pc.not_equal(has_ended, kept[_HAD_ENDED]), pc.not_equal(kept[_DIGEST], kept[_STORED_DIGEST]))
        for row in kept.filter(changed).to_pylist():
            old = self._at("stored", row[_STORED])
            if row[_HAD_ENDED]:
                # A row that was marked as deleted is back.
                self._update(self._at("staged", row[_STAGED]), old, self._load.schema.names)
            elif end and row[end]:
                self._end(old | self._ending, row[self._key_name])
            else:
                find = "SELECT document FROM staged WHERE key = ? AND digest = ?"
                (data,) = self._disk.execute(find, (row[self._key_name], row[_DIGEST])).fetchone()
                self._update(self._codec.load(data), old, self._compared)

    def _new_documents(self) -> Iterator[list[Document]]:
        added = self._sql.rows(Condition(field=_STORED, operator="IS NULL"), (SortKey(field=_STAGED),))
        places = (place for batch in added for place in batch[_STAGED].to_pylist())
        for chunk in chunks(
            self._disk.execute("SELECT document FROM staged WHERE rowid = ?", (one,)).fetchone() for one in places
        ):
            yield [self._codec.load(data) for (data,) in chunk]

    def _with_id(self, document: Document, generation: str) -> Document:
        """Equal rows get different ids, by their number among their copies."""
        digest = self._row_digest(document)
        seed = hashlib.sha256(f"{generation}/{digest}/{self._count_copy(digest)}".encode()).digest()
        return {ID: self._store.hashed_id(seed)} | document

    def _count_copy(self, digest: str) -> int:
        count = "INSERT INTO copies VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"
        return int(self._disk.execute(count, (digest,)).fetchall()[0][0])

    def _row_digest(self, document: Document) -> str:
        values = token(self._codec, document, self._load.matched_by or self._load.schema.names)
        return hashlib.sha256(values.encode()).hexdigest()[:32]

    def _is_live(self, old: Document) -> bool:
        return self._load.end_column is None or old.get(self._load.end_column) is None

    def _end(self, ended: Document, key: str | None) -> None:
        """With a `key`, the version stays open if its successor cannot be written."""
        self._disk.execute(
            "INSERT OR IGNORE INTO endings VALUES (?, ?, ?)", (self._codec.dump(ended), self._id(ended), key)
        )

    def _at(self, table: str, place: int) -> Document:
        return self._codec.load(
            self._disk.execute(f"SELECT document FROM {table} WHERE rowid = ?", (place,)).fetchone()[0]
        )

    def _update(self, new: Document, old: Document, names: Iterable[str]) -> None:
        changed = self._differences(new, old, names)
        if changed:
            result = {name: value for name, value in old.items() if name in new or name not in changed}
            result |= {name: new[name] for name in changed if name in new}
            self._write(Action("update", result, changed))

    def _differences(self, new: Document, old: Document, names: Iterable[str]) -> list[str]:
        dump = self._codec.dump
        return [
            name
            for name in names
            if name != ID
            and (name in new or name in old)
            and ((name in new) != (name in old) or dump({"": new[name]}) != dump({"": old[name]}))
        ]

    def _create(self, documents: list[Document]) -> None:
        for document in documents:
            if ID not in document:
                seed = hashlib.sha256(token(self._codec, document, self._load.primary_key).encode()).digest()
                document[ID] = self._store.new_id(document, self._load.primary_key) or self._store.hashed_id(seed)
        taken = set()
        for new, old in self._pairs(documents, [ID]) if self._keys != (ID,) else ():
            if not self._disk.execute("SELECT 1 FROM deletes WHERE id = ?", (self._id(old),)).fetchone():
                taken.add(id(new))
                # An equal one is what an earlier try of this load left.
                if self._differences(new, old, new):
                    self._refuse(new, f"another document has its {ID}. To update that one, use mode: upsert")
        for document in documents:
            if id(document) not in taken:
                self._write(Action("create", document))

    def _write(self, action: Action) -> None:
        row = self._codec.dump(action.document), self._id(action.document), action.kind, json.dumps(action.changed)
        if not self._disk.execute("INSERT OR IGNORE INTO writes VALUES (?, ?, ?, ?)", row).rowcount:
            self._refuse(action.document, f"another row has its {ID}")

    def _pairs(self, documents: list[Document], keys: Sequence[str]) -> Iterator[tuple[Document, Document]]:
        """Each with those in the table that have its key."""
        wanted = defaultdict(list)
        for document in documents:
            wanted[token(self._codec, document, keys)].append(document)
        if documents:
            with closing(self._store.lookup(self._load.table, keys, documents)) as pages:
                for page in pages:
                    yield from ((new, old) for old in page for new in wanted.get(token(self._codec, old, keys), ()))

    def _documents(self, select: str) -> Iterator[list[Document]]:
        for chunk in chunks(self._disk.execute(select)):
            yield [self._codec.load(data) for (data,) in chunk]

    def _key(self, document: Document) -> str:
        return token(self._codec, document, self._keys)

    def _id(self, document: Document) -> str:
        return token(self._codec, document, [ID])
