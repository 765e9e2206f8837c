"""A lock for a store that has none: a record that its holder keeps renewing, and that expires if the holder dies."""

import hashlib
import threading
import time
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from openetl_dagster.types.errors import AdapterError, ErrorCode

# All releases must agree on this, or one would take a lease that another still holds.
EXPIRY_SECONDS = 60.0


class LeaseRecord(NamedTuple):
    # The id of the run that has the lease. Empty if the lease is free.
    holder: str = ""
    # What a swap compares, such as an ETag. It changes with every write, and is None if nothing is stored.
    revision: str | None = None
    # Seconds since the last write, if the store tells that by its own clock.
    age: float | None = None


class Lease(ABC):
    """A subclass stores the record, with `read` and `swap`. The clocks of two machines never have to agree."""

    renewals_per_expiry = 4
    lost_code = ErrorCode.UPLOAD_FAILED

    def __init__(self, label: str, folder: Path) -> None:
        """The holder keeps a file in `folder` locked. If it dies, a run that finds that file need not wait."""
        self.label, self._folder, self._id = label, folder, uuid.uuid4().hex
        self._process_lock = self._process_lock_of(self._id)
        self._written, self._written_at = LeaseRecord(), 0.0
        self._seen, self._seen_since = LeaseRecord(), 0.0
        self._writing, self._released = threading.Lock(), threading.Event()

    @abstractmethod
    def read(self) -> LeaseRecord: ...

    @abstractmethod
    def swap(self, old: LeaseRecord, holder: str) -> LeaseRecord | None:
        """Stores the holder and gives the new record. Gives None if the stored revision is no longer that of `old`."""

    @property
    def is_held(self) -> bool:
        return self._written.holder == self._id

    def try_acquire(self) -> bool:
        if self.is_held:
            return True
        now, found = time.monotonic(), self.read()
        if found.revision != self._seen.revision:
            self._seen, self._seen_since = found, now
        age = now - self._seen_since if found.age is None else found.age
        if found.holder and age <= EXPIRY_SECONDS and not self._has_died(found.holder):
            return False
        self._process_lock.acquire()
        if (written := self.swap(found, self._id)) is None:
            return False
        self._written, self._written_at = written, now
        threading.Thread(target=self._keep_renewing, name="openetl-lease", daemon=True).start()
        with suppress(OSError):
            Path(self._process_lock_of(found.holder).lock_file).unlink()
        return True

    def renew(self) -> None:
        """Raises if another run has taken the lease, which happens when this run stalls for too long."""
        if not self._write(self._id):
            raise taken_over(self.label, self.lost_code)

    def confirm(self) -> None:
        """Like `renew`, but sends no request if the last renewal is recent. Call it before each write."""
        if self.is_held and time.monotonic() - self._written_at > EXPIRY_SECONDS / 4:
            self.renew()

    def release(self) -> None:
        self._released.set()
        # A swap whose answer was lost may have taken the lease, so `is_held` is not enough here.
        if not self._process_lock.is_locked:
            return
        try:
            # After an error the file stays, and tells the next run on this machine that it need not wait.
            with suppress(AdapterError):
                self._write("")
                Path(self._process_lock.lock_file).unlink(missing_ok=True)
        finally:
            self._process_lock.release(force=True)

    def _write(self, holder: str) -> bool:
        with self._writing:
            if holder and self._released.is_set():
                return False
            now, written = time.monotonic(), self.swap(self._written, holder) if self.is_held else None
            # An earlier write may have arrived although its answer did not.
            if written is None and (found := self.read()).holder == self._id:
                written = self.swap(found, holder)
            if written is not None:
                self._written, self._written_at = written, now
            return written is not None

    def _keep_renewing(self) -> None:
        while not self._released.wait(EXPIRY_SECONDS / self.renewals_per_expiry):
            # The run learns of a lost lease before its next write.
            with suppress(AdapterError):
                self.renew()

    def _process_lock_of(self, holder: str) -> FileLock:
        name = f"openetl-{hashlib.sha256(holder.encode()).hexdigest()[:16]}.lock"
        return FileLock(self._folder / name, thread_local=False)

    def _has_died(self, holder: str) -> bool:
        """Known only of a run on this machine: its file is there, and the system has freed the lock on it."""
        lock = self._process_lock_of(holder)
        with suppress(Timeout, OSError):
            if Path(lock.lock_file).exists():
                with lock.acquire(blocking=False):
                    return True
        return False


def taken_over(label: str, code: ErrorCode = ErrorCode.UPLOAD_FAILED) -> AdapterError:
    return AdapterError(f"Another run took over {label} while this one was stalled. Run again.", code, retryable=True)
