"""The record of what one asset has sent to one endpoint, so that no row is sent twice."""

import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic import Field

from openetl_dagster.core.staging.reject_storage import fetch_in_pieces, in_pieces
from openetl_dagster.core.state import Stored, TableState
from openetl_dagster.core.target import StateStore
from openetl_dagster.runtime.store.base import ProjectStore
from openetl_dagster.types.records import dumps, loads

_METADATA = "book"


class UploadMetadata(Stored):
    # The columns that identify a row: a key, or else all columns of the first load.
    identity: list[str] = Field(default_factory=list)
    is_key: bool = False
    steps: str = ""
    # The `digest_kind` of each such column that has held a value. Another kind may give a value another digest.
    kinds: dict[str, str] = Field(default_factory=dict)
    # The Arrow schema of the last load.
    columns: str = ""
    state: TableState | None = None
    # Whether the user has asked for all rows to be sent again.
    is_forgotten: bool = False


class SentRequest(Stored):
    """A request is stored before it is sent, and removed once its outcome is known."""

    id: str = Field(default_factory=lambda: str(uuid.uuid4()))
    at: float = Field(default_factory=time.time)
    # The digest of each row, by row id.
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
        text = self._store.get(f"{_METADATA}/{self.name}").get(_METADATA)
        return UploadMetadata.parse(text, "The record of uploads") if text else UploadMetadata()

    def update(self, **changes: Any) -> None:
        changed = self.metadata.model_copy(update=changes)
        self._store.put(f"{_METADATA}/{self.name}", {_METADATA: changed.model_dump_json()})

    def sent(self, ids: Sequence[str]) -> dict[str, str]:
        return self._store.get(self._sent, ids)

    def register(self, sender: str) -> None:
        """Lists this record under its destination, so that other pipelines find it. `sender` is shown to users."""
        self._store.put(self._senders, {self.name: sender})

    def others(self) -> dict[str, "SentRows"]:
        senders = self._store.get(self._senders)
        return {sender: SentRows(self._store, name) for name, sender in senders.items() if name != self.name}

    def open(self, request: SentRequest) -> None:
        self._store.put(self._open, {request.id: request.model_dump_json()})

    def settle(self, request: SentRequest, sent: Sequence[str]) -> None:
        # In this order, a crash in between leaves the rows in doubt, and never has them sent again.
        self._store.put(self._sent, {id_: request.marks[id_] for id_ in sent})
        self._store.put(self._open, {request.id: None})

    def is_empty(self) -> bool:
        return not (self._store.has(self._sent) or self._store.has(self._open))

    def decide(self, ids: Collection[str] | None, *, arrived: bool) -> int:
        """Records the user's decision on rows in doubt, and returns their number. `ids` of None means all."""
        count = 0
        for request in self.in_doubt():
            rows = dict(zip(request.marks, loads(request.rows.encode()), strict=True))
            if not (chosen := [id_ for id_ in rows if ids is None or id_ in ids]):
                continue
            if rest := {id_: digest for id_, digest in request.marks.items() if id_ not in chosen}:
                # The service may remember the request with all its rows, so the smaller request must not be retried.
                rest_rows = dumps([rows[id_] for id_ in rest])
                self.open(SentRequest(at=request.at, is_intact=False, marks=rest, rows=rest_rows))
            self.settle(request, chosen if arrived else [])
            count += len(chosen)
        return count

    def in_doubt(self) -> list[SentRequest]:
        requests = [SentRequest.parse(text, "The record of uploads") for text in self._store.get(self._open).values()]
        return sorted(requests, key=lambda request: request.at)

    def save_states(self, states: dict[str, TableState]) -> None:
        """A record belongs to one pipeline, so there is at most one state."""
        self.update(state=next(iter(states.values()), None))

    def rejects(self, pipeline: str) -> Mapping[str, str]:
        return fetch_in_pieces(self._store.sizes(self._rejects), lambda ids: self._store.get(self._rejects, ids))

    def set_rejects(self, rejects: Mapping[str, str]) -> None:
        # The new rejects are written first, so that a crash in between loses none.
        for piece in in_pieces(rejects):
            self._store.put(self._rejects, piece)
        self._store.put(self._rejects, {id_: None for id_, _ in self._store.sizes(self._rejects) if id_ not in rejects})

    def forget(self) -> None:
        for space in (self._sent, self._open, self._rejects, f"{_METADATA}/{self.name}"):
            self._store.clear(space)
        self.update(is_forgotten=True)
