"""A stream's state: the engine's progress, and the rows near the watermark that Airbyte already has."""

import base64
import hashlib
from collections import Counter
from typing import Any

from openetl_dagster.core.state import Progress, Stored

_OURS = "openetl"
_DIGEST_BYTES = 12
# This is 80 kB of state. Further rows are sent again, which the protocol allows.
MAX_REMEMBERED = 5000


class Bookmark(Stored):
    progress: Progress | None = None
    # Where the next read starts.
    cursor: str | None = None
    # The digests of rows that the next read will find again.
    sent: str = ""

    def to_state(self) -> dict[str, Any]:
        # Our state is one opaque text, so that users edit only `cursor`.
        return ({} if self.cursor is None else {"cursor": self.cursor}) | {_OURS: self.model_dump_json()}


def read_state(state: dict[str, Any], stream: str, cursor_field: str | None) -> tuple[Bookmark, str | None]:
    """If a user has edited the cursor, gives an empty bookmark and that cursor."""
    bookmark = Bookmark.parse(str(state[_OURS]), f'The state of "{stream}"') if _OURS in state else Bookmark()
    shown = state.get("cursor", state.get(cursor_field or ""))
    return (bookmark, None) if shown is None or shown == bookmark.cursor else (Bookmark(), str(shown))


class SentRowFilter:
    """Keeps rows from being sent twice. The engine reads some rows again, to miss no tie or late commit."""

    def __init__(self, sent: str) -> None:
        raw = base64.b64decode(sent)
        self._earlier = Counter(raw[at : at + _DIGEST_BYTES] for at in range(0, len(raw), _DIGEST_BYTES))
        self._next: list[bytes] = []

    @property
    def has_room(self) -> bool:
        return len(self._next) < MAX_REMEMBERED

    @property
    def remembered(self) -> str:
        return base64.b64encode(b"".join(sorted(self._next))).decode()

    def remember(self, rows: list[bytes]) -> None:
        self._next += map(_digest, rows[: MAX_REMEMBERED - len(self._next)])

    def new_among(self, rows: list[bytes]) -> list[bytes]:
        return [row for row in rows if not self._take(_digest(row))] if self._earlier else rows

    def _take(self, digest: bytes) -> bool:
        if found := self._earlier.get(digest, 0) > 0:
            self._earlier[digest] -= 1
        return found


def _digest(row: bytes) -> bytes:
    return hashlib.blake2b(row, digest_size=_DIGEST_BYTES).digest()
