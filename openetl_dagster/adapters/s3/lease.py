"""A lock in the bucket, which its holder renews and which lapses if the holder dies."""

import threading
import time
import uuid
from contextlib import ExitStack, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path

from filelock import FileLock, Timeout

from openetl_dagster.adapters.s3.bucket import Bucket
from openetl_dagster.core.state import Stored
from openetl_dagster.types.errors import AdapterError, ErrorCode

LEASE_SECONDS = 60.0
_POLL_SECONDS = 0.5


class _Claim(Stored):
    # Empty once it is released.
    holder: str
    # Makes each write's ETag a new one.
    nonce: str


class Lease:
    """Runs in one project folder also share a local lock, so that they need not wait out a killed run's lease."""

    def __init__(self, bucket: Bucket, key: str, folder: Path, resources: ExitStack) -> None:
        self._bucket, self._key, self._resources = bucket, key, resources
        self._local = FileLock(folder / "lock", thread_local=False)
        self._last_holder = folder / "holder"
        self._id, self._etag = uuid.uuid4().hex, ""
        self._writing, self._released = threading.Lock(), threading.Event()
        self._next_try = 0.0

    @property
    def is_held(self) -> bool:
        return bool(self._etag)

    def try_acquire(self) -> bool:
        time.sleep(max(self._next_try - time.monotonic(), 0))
        self._next_try = time.monotonic() + _POLL_SECONDS
        with ExitStack() as held:
            try:
                held.enter_context(self._local.acquire(blocking=False))
            except Timeout:
                return False
            if not self._take():
                return False
            held.callback(self._release)
            threading.Thread(target=self._keep, name="openetl-lease", daemon=True).start()
            self._resources.push(held.pop_all())
            return True

    def renew(self) -> None:
        if not self._write(self._id):
            raise lost(self._bucket.url(self._key))

    def _take(self) -> bool:
        if found := self._bucket.find("get_object", self._key):
            holder = _Claim.parse(found["Body"], self._bucket.url(self._key)).holder
            # Both times are the server's.
            age = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"]) - found["LastModified"]
            has_died_here = self._last_holder.exists() and self._last_holder.read_text() == holder
            if holder and age.total_seconds() <= LEASE_SECONDS and not has_died_here:
                return False
        self._last_holder.write_text(self._id)
        self._etag = self._bucket.swap(self._key, _claim(self._id), found["ETag"] if found else None) or ""
        return self.is_held

    def _write(self, holder: str) -> bool:
        with self._writing:
            if holder and self._released.is_set():
                return False
            etag = self._bucket.swap(self._key, _claim(holder), self._etag)
            # An earlier renewal may have arrived although its answer did not.
            if (
                not etag
                and (found := self._bucket.find("get_object", self._key))
                and self._id.encode() in found["Body"]
            ):
                etag = self._bucket.swap(self._key, _claim(holder), found["ETag"])
            self._etag = etag or self._etag
            return bool(etag)

    def _keep(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 4):
            # The run finds out when it next writes.
            with suppress(AdapterError):
                self.renew()

    def _release(self) -> None:
        self._released.set()
        # Unreleased, it lapses.
        with suppress(AdapterError):
            self._write("")


def _claim(holder: str) -> bytes:
    return _Claim(holder=holder, nonce=uuid.uuid4().hex).model_dump_json().encode()


def lost(label: str) -> AdapterError:
    message = f"Another run took over {label} while this one was stalled. Run again."
    return AdapterError(message, ErrorCode.UPLOAD_FAILED, retryable=True)
