"""Works out on disk, before anything is written, what a load must create, update and delete."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import pairwise

import pyarrow as pa

from openetl_dagster.adapters.documents.census import ID
from openetl_dagster.adapters.documents.codec import Document
from openetl_dagster.adapters.documents.scratch import chunks, rank, scratch, token
from openetl_dagster.adapters.documents.store import Action, Column, Scan, Store
from openetl_dagster.config.filters import conditions
from openetl_dagster.core.state import VALID_FROM, VALID_TO
from openetl_dagster.core.target import Load
from openetl_dagster.engine.modes import not_ours
from openetl_dagster.sql.duckdb.filtering import row_mask
from openetl_dagster.types.errors import AdapterError, ErrorCode

_TABLES = """
CREATE TABLE staged (document BLOB, key TEXT UNIQUE, rank TEXT, origin TEXT);
CREATE TABLE departed (document BLOB, key TEXT UNIQUE, rank TEXT);
CREATE TABLE survivors (key TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE copies (key TEXT PRIMARY KEY, present INT, met INT) WITHOUT ROWID;
CREATE TABLE deletes (document BLOB, id TEXT UNIQUE);
CREATE TABLE writes (document BLOB, id TEXT UNIQUE, kind TEXT, changed TEXT);
CREATE TABLE endings (document BLOB, id TEXT UNIQUE, key TEXT);
CREATE TABLE open_versions (document BLOB, key TEXT, rank TEXT);
CREATE INDEX endings_by_key ON endings (key);
"""
_KEEP = "ON CONFLICT DO UPDATE SET document = excluded.document, rank = excluded.rank WHERE"
# Of two rows with one key, which stays.
_REPEATS = {
    "update": f"{_KEEP} excluded.rank >= rank",
    "ignore": f"{_KEEP} excluded.rank != '' AND (rank = '' OR excluded.rank < rank)",
    "error": "ON CONFLICT DO NOTHING",
}


class Merge:
    """`load` is in the table's own names and types."""

    def __init__(self, store: Store, load: Load, refuse: Callable[[Document, str], None]) -> None:
        self._store, self._codec, self._load, self._refuse = store, store.codec, load, refuse
        self._keys = () if load.mode == "append" else load.keys
        # What the rows from one row of the source share.
        self._origin = load.departure_keys or self._keys
        self._disk = scratch(_TABLES)
        self._ending: Document = {}
        # Rows that end in place of being deleted.
        self.ended = 0

    def close(self) -> None:
        self._disk.close()

    def stage(self, documents: Sequence[Document]) -> None:
        load = self._load
        rows = [(*self._row(one, self._keys), token(self._codec, one, self._origin)) for one in documents]
        repeats = _REPEATS[load.on_conflict if load.mode == "upsert" else "error"]
        added = self._disk.executemany(f"INSERT INTO staged VALUES (?, ?, ?, ?) {repeats}", rows).rowcount
        if added < len(rows) and repeats == _REPEATS["error"]:
            raise self._conflict("the source repeats a key")

    def depart(self, documents: Sequence[Document]) -> None:
        rows = [self._row(document, self._origin) for document in documents]
        repeats = f"{_KEEP} rank != '' AND (excluded.rank = '' OR excluded.rank >= rank)"
        self._disk.executemany(f"INSERT INTO departed VALUES (?, ?, ?) {repeats}", rows)

    def survive(self, documents: Sequence[Document]) -> None:
        self._disk.executemany("INSERT OR IGNORE INTO survivors VALUES (?)", [(self._key(one),) for one in documents])

    def staged(self) -> Iterator[list[Document]]:
        """Without those that a newer version of theirs has taken out of the filters."""
        self._disk.execute(
            "DELETE FROM staged WHERE rank != '' AND rank < (SELECT rank FROM departed WHERE key = staged.origin)"
        )
        return self._documents("SELECT document FROM staged ORDER BY rowid")

    def plan(self, columns: Mapping[str, Column], generation: str, ending: Document) -> None:
        """`generation` is the same for all tries of one load, and gives appended rows the same ids."""
        load, self._ending = self._load, ending
        staged = self.staged()
        if load.clears or load.prunes or load.identity:
            for page in self._in_scope(columns):
                self._take_stock(page)
        for departed in self._documents("SELECT document FROM departed"):
            for new, old in self._pairs(departed, self._origin):
                is_staged = self._disk.execute("SELECT 1 FROM staged WHERE key = ?", (self._key(old),)).fetchone()
                if not is_staged and (not self._rank(new) or self._is_not_older(new, old)):
                    self._delete(old)
        new_ones = self._new_versions if load.history else self._unknown
        for documents in staged:
            self._create(new_ones(documents) if self._keys else self._numbered(documents, generation))
        if not load.may_delete and (self.ended or self._disk.execute("SELECT 1 FROM deletes").fetchone()):
            raise not_ours(load.table)

    def overlaps(self) -> Iterator[list[Action]]:
        """Ends each open version of a history where a later one starts."""
        codec = self._codec
        with closing(self._store.scan(Scan(self._load.table, {}))) as pages:
            versions = (old for page in pages for old in page if self._is_live(old))
            rows = ((codec.dump(old), self._key(old), rank(codec, old, VALID_FROM)) for old in versions)
            self._disk.executemany("INSERT INTO open_versions VALUES (?, ?, ?)", rows)
        paired = "SELECT document, lead(document) OVER (PARTITION BY key ORDER BY rank) AS later FROM open_versions"
        for chunk in chunks(self._disk.execute(f"SELECT * FROM ({paired}) WHERE later IS NOT NULL")):
            yield [
                Action("update", codec.load(old) | {VALID_TO: codec.load(later)[VALID_FROM]}, [VALID_TO])
                for old, later in chunk
            ]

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

    def _take_stock(self, page: list[Document]) -> None:
        load = self._load
        kept = "SELECT 1 FROM staged WHERE key = ?1 UNION ALL SELECT 1 FROM survivors WHERE key = ?1"
        for old in page:
            if load.clears or (load.prunes and not self._disk.execute(kept, (self._key(old),)).fetchone()):
                self._delete(old)
            elif load.identity:
                count = "INSERT INTO copies VALUES (?, 1, 0) ON CONFLICT DO UPDATE SET present = present + 1"
                self._disk.execute(count, (self._digest(old),))

    def _in_scope(self, columns: Mapping[str, Column]) -> Iterator[list[Document]]:
        load = self._load
        schema = pa.schema(columns[name].field for name in dict.fromkeys(one.field for one in conditions(load.scope)))
        mask = row_mask(load.scope, schema) if load.scope else None
        # A row that ends is written back whole.
        fields = None if load.end_column else list(dict.fromkeys((*self._keys, *load.identity, *schema.names)))
        with closing(self._store.scan(Scan(load.table, columns, load.scope, fields))) as pages:
            for page in pages:
                passed = mask(self._codec.batch(page, schema)).to_pylist() if mask else [True] * len(page)
                yield [document for document, passes in zip(page, passed, strict=True) if passes]

    def _unknown(self, documents: list[Document]) -> list[Document]:
        """Settles those whose key the table holds, and gives the others."""
        load, known = self._load, set()
        for new, old in self._pairs(documents, self._keys):
            if load.clears:
                self._delete(old)
                continue
            known.add(id(new))
            if not self._is_live(old):
                if self._is_not_older(new, old):
                    self._update(new, old, load.schema.names)
            elif load.on_conflict == "error":
                raise self._conflict("a row has a key that the table holds already, and on_conflict is error")
            elif load.on_conflict == "update" and self._is_not_older(new, old):
                self._update(
                    new, old, load.tracked_columns if load.end_column else load.update_fields or load.schema.names
                )
        return [new for new in documents if id(new) not in known]

    def _new_versions(self, documents: list[Document]) -> list[Document]:
        """Ends the versions that these follow, and gives those that are to be added."""
        unwanted, open_versions = set(), defaultdict(list)
        for new, old in self._pairs(documents, self._keys):
            if not self._is_not_older(new, old):
                unwanted.add(id(new))
            if self._is_live(old):
                open_versions[id(new)].append(old)
        for new in documents:
            versions = sorted(open_versions[id(new)], key=lambda old: rank(self._codec, old, VALID_FROM))
            # Only a run that was killed leaves more than one.
            for earlier, later in pairwise(versions):
                self._end(earlier, {VALID_TO: later[VALID_FROM]})
            for current in versions[-1:]:
                # A version that is older than a column lacks the field, which is as good as NULL.
                held = dict.fromkeys(new) | current
                if self._is_not_older(new, current) and self._differences(new, held, self._load.tracked_columns):
                    self._end(current, self._ending, self._key(new))
                    unwanted.discard(id(new))
                else:
                    unwanted.add(id(new))
        return [new for new in documents if id(new) not in unwanted]

    def _is_live(self, old: Document) -> bool:
        return self._load.end_column is None or old.get(self._load.end_column) is None

    def _is_not_older(self, new: Document, old: Document) -> bool:
        return self._load.overrules or self._rank(new) >= self._rank(old)

    def _end(self, old: Document, ending: Document, successor: str | None = None) -> int:
        row = self._codec.dump(old | ending), self._id(old), successor
        return self._disk.execute("INSERT OR IGNORE INTO endings VALUES (?, ?, ?)", row).rowcount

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

    def _numbered(self, documents: list[Document], generation: str) -> list[Document]:
        """Equal rows are counted, so that a source with two of them gives the table two."""
        count = "INSERT INTO copies VALUES (?, 0, 1) ON CONFLICT DO UPDATE SET met = met + 1 RETURNING present, met"
        fresh = []
        for document in documents:
            digest = self._digest(document)
            ((present, met),) = self._disk.execute(count, (digest,)).fetchall()
            if met > present:
                seed = hashlib.sha256(f"{generation}/{digest}/{met}".encode()).digest()
                fresh.append({ID: self._store.hashed_id(seed)} | document)
        return fresh

    def _create(self, documents: list[Document]) -> None:
        for document in documents:
            if ID not in document:
                seed = hashlib.sha256(token(self._codec, document, self._load.table_key).encode()).digest()
                document[ID] = self._store.new_id(document, self._load.table_key) or self._store.hashed_id(seed)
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

    def _delete(self, old: Document) -> None:
        if self._load.end_column:
            self.ended += self._is_live(old) and self._end(old, self._ending)
            return
        self._disk.execute("INSERT OR IGNORE INTO deletes VALUES (?, ?)", (self._codec.dump(old), self._id(old)))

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

    def _row(self, document: Document, keys: Sequence[str]) -> tuple[bytes, str | None, str]:
        return self._codec.dump(document), token(self._codec, document, keys) if keys else None, self._rank(document)

    def _key(self, document: Document) -> str:
        return token(self._codec, document, self._keys)

    def _id(self, document: Document) -> str:
        return token(self._codec, document, [ID])

    def _digest(self, document: Document) -> str:
        values = token(self._codec, document, self._load.identity or self._load.schema.names)
        return hashlib.sha256(values.encode()).hexdigest()[:32]

    def _rank(self, document: Document) -> str:
        return rank(self._codec, document, self._load.version if self._load.mode == "upsert" else None)

    def _conflict(self, what: str) -> AdapterError:
        return AdapterError(f"Key ({', '.join(self._keys)}): {what}.", ErrorCode.VALIDATION_FAILED)
