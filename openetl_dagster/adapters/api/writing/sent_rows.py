"""The record of what one asset has sent to one endpoint, so that no row goes twice."""

import hashlib
import sqlite3
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import orjson
from pydantic import Field

from openetl_dagster.core.staging.reject_storage import fetch_in_pieces, in_pieces
from openetl_dagster.core.state import Stored, TableState
from openetl_dagster.core.target import StateStore
from openetl_dagster.runtime.store.base import ProjectStore
from openetl_dagster.types.records import dumps, loads

_BOOK = "book"


class UploadMetadata(Stored):
    # The columns that tell rows apart: a key, or else all that the first load had.
    identity: list[str] = Field(default_factory=list)
    is_key: bool = False
    steps: str = ""
    # The kind of each of those columns that has held a value. Another kind may spell the same value in another way.
    kinds: dict[str, str] = Field(default_factory=dict)
    # The Arrow schema of the last load.
    columns: str = ""
    state: TableState | None = None
    # Whether the user has asked for all rows to be sent again.
    is_forgotten: bool = False


class SentRequest(Stored):
    """Noted before it is sent, and removed once its outcome is known."""

    id: str = Field(default_factory=lambda: str(uuid.uuid4()))
    at: float = Field(default_factory=time.time)
    # By row id, the digest of what is sent.
    marks: dict[str, str]
    # The rows as JSON, in the same order.
    rows: str
    is_intact: bool = True


class SentRows(StateStore):
    """Holds digests of the rows that were sent, and the rows themselves only while they are in doubt."""

    def __init__(self, store: ProjectStore, name: str, destination: str = "") -> None:
        self._store, self.name, self._senders = store, name, f"senders/{destination}"
        self._sent, self._open, self._rejects = (f"{kind}/{name}" for kind in ("sent", "sending", "rejects"))

    @property
    def metadata(self) -> UploadMetadata:
        text = self._store.get(f"{_BOOK}/{self.name}").get(_BOOK)
        return UploadMetadata.parse(text, "The record of uploads") if text else UploadMetadata()

    def update(self, **changes: Any) -> None:
        self._store.put(f"{_BOOK}/{self.name}", {_BOOK: self.metadata.model_copy(update=changes).model_dump_json()})

    def sent(self, ids: Sequence[str]) -> dict[str, str]:
        return self._store.get(self._sent, ids)

    def sign(self, sender: str) -> None:
        """Makes this record known, under a name for people, to the others of its destination."""
        self._store.put(self._senders, {self.name: sender})

    def others(self) -> dict[str, "SentRows"]:
        senders = self._store.get(self._senders)
        return {sender: SentRows(self._store, name) for name, sender in senders.items() if name != self.name}

    def open(self, request: SentRequest) -> None:
        self._store.put(self._open, {request.id: request.model_dump_json()})

    def settle(self, request: SentRequest, sent: Sequence[str]) -> None:
        # In this order, a crash in between leaves a doubt and never a row that is sent again.
        self._store.put(self._sent, {id_: request.marks[id_] for id_ in sent})
        self._store.put(self._open, {request.id: None})

    def is_empty(self) -> bool:
        return not (self._store.has(self._sent) or self._store.has(self._open))

    def decide(self, ids: Collection[str] | None, *, arrived: bool) -> int:
        """Settles rows in doubt on the user's word. None means all. Gives their number."""
        count = 0
        for request in self.in_doubt():
            rows = dict(zip(request.marks, loads(request.rows.encode()), strict=True))
            if not (chosen := [id_ for id_ in rows if ids is None or id_ in ids]):
                continue
            if rest := {id_: mark for id_, mark in request.marks.items() if id_ not in chosen}:
                # It is no longer the request that the service may remember, so it must not be repeated.
                self.open(
                    SentRequest(at=request.at, is_intact=False, marks=rest, rows=dumps([rows[id_] for id_ in rest]))
                )
            self.settle(request, chosen if arrived else [])
            count += len(chosen)
        return count

    def in_doubt(self) -> list[SentRequest]:
        requests = [SentRequest.parse(text, "The record of uploads") for text in self._store.get(self._open).values()]
        return sorted(requests, key=lambda request: request.at)

    def save_states(self, states: dict[str, TableState]) -> None:
        """A record belongs to one pipeline."""
        self.update(state=next(iter(states.values()), None))

    def rejects(self, pipeline: str) -> Mapping[str, str]:
        return fetch_in_pieces(self._store.sizes(self._rejects), lambda ids: self._store.get(self._rejects, ids))

    def set_rejects(self, rejects: Mapping[str, str]) -> None:
        # The new ones first, so that a kill in between loses none.
        for piece in in_pieces(rejects):
            self._store.put(self._rejects, piece)
        self._store.put(self._rejects, {id_: None for id_, _ in self._store.sizes(self._rejects) if id_ not in rejects})

    def forget(self) -> None:
        for space in (self._sent, self._open, self._rejects, f"{_BOOK}/{self.name}"):
            self._store.clear(space)
        self.update(is_forgotten=True)


class Copies:
    """Counts, on disk, how often each id has come up in one load."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, copies INTEGER) WITHOUT ROWID")

    def close(self) -> None:
        self._database.close()

    def count(self, id_: str) -> int:
        statement = "INSERT INTO seen VALUES (?, 1) ON CONFLICT DO UPDATE SET copies = copies + 1 RETURNING copies"
        return int(self._database.execute(statement, [id_]).fetchall()[0][0])


def digest(value: Any) -> str:
    """The same for 1, 1.0 and "1", since a file's guessed types change with its other rows."""
    return hashlib.sha256(orjson.dumps(_plain(value), option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    if value is None or isinstance(value, str):
        return value
    text = dumps(value)
    return text.rstrip("0").rstrip(".") if "." in text and "e" not in text.lower() else text
