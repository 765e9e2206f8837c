"""A lock in a store that has none: a note that its holder keeps renewing. No two clocks have to agree."""

import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from openetl_dagster.adapters.documents.store import Store, short_hash
from openetl_dagster.core.state import Stored
from openetl_dagster.types.errors import AdapterError, ErrorCode

# A note that has not changed for this long is a dead run's.
EXPIRY_SECONDS = 60.0


class Holder(Stored):
    token: str
    beat: int = 0


class Lease:
    def __init__(self, store: Store, table: str) -> None:
        self._store, self._table, self._name = store, table, f"lock:{table}"
        self._token = uuid.uuid4().hex
        self._sign_of_life = _sign_of_life(self._token)
        self._watched: tuple[str | None, float] = (None, 0.0)
        self._renewed: float | None = None
        self._may_hold = False
        self._renewing, self._ended = threading.Lock(), threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def try_acquire(self) -> bool:
        if self._renewed is not None:
            return True
        now, text = time.monotonic(), self._store.note(self._name)
        if text != self._watched[0]:
            self._watched = text, now
        if text and now - self._watched[1] < EXPIRY_SECONDS and not _has_died(self._holder(text).token):
            return False
        self._sign_of_life.acquire()
        # The note may be saved even if the answer is lost.
        self._may_hold = True
        if not self._store.swap_note(self._name, text, Holder(token=self._token).model_dump_json()):
            return False
        self._renewed = now
        self._heart.start()
        return True

    def confirm(self) -> None:
        """Call before each write, since a run that stood still may have been taken for dead."""
        if self._renewed is not None and time.monotonic() - self._renewed > EXPIRY_SECONDS / 4 and not self._renew():
            message = f"This run stood still for too long, and another took over {self._table}."
            raise AdapterError(message, ErrorCode.TIMEOUT)

    def release(self) -> None:
        self._ended.set()
        try:
            if self._renewed is not None:
                self._heart.join()
            if self._may_hold:
                text = self._store.note(self._name)
                if text and self._holder(text).token == self._token:
                    self._store.swap_note(self._name, text, None)
            Path(self._sign_of_life.lock_file).unlink(missing_ok=True)
        except AdapterError:
            # The file stays, and tells the next run on this machine that it need not wait.
            pass
        finally:
            self._sign_of_life.release(force=True)

    def _beat(self) -> None:
        while not self._ended.wait(EXPIRY_SECONDS / 12):
            with suppress(AdapterError):
                self._renew()

    def _renew(self) -> bool:
        with self._renewing:
            now, text = time.monotonic(), self._store.note(self._name)
            if not text or (holder := self._holder(text)).token != self._token:
                return False
            following = Holder(token=self._token, beat=holder.beat + 1)
            if renewed := self._store.swap_note(self._name, text, following.model_dump_json()):
                self._renewed = now
            return renewed

    def _holder(self, text: str) -> Holder:
        return Holder.parse(text, f"The lock of {self._table}")


def _sign_of_life(token: str) -> FileLock:
    return FileLock(Path(tempfile.gettempdir(), f"openetl-{short_hash(token)}.lock"), thread_local=False)


def _has_died(token: str) -> bool:
    """Known only of a run on this machine: its file is there, and the system has freed the lock on it."""
    lock = _sign_of_life(token)
    path = Path(lock.lock_file)
    try:
        if not path.exists():
            return False
        with lock.acquire(blocking=False):
            path.unlink(missing_ok=True)
    except (Timeout, OSError):
        return False
    return True
