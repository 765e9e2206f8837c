"""Makes runs on one table or file wait for each other. The system frees these locks when a process dies."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.errors import AdapterError, ErrorCode

# This is long, since the other run may be a first load.
LONGEST_WAIT_SECONDS = 6 * 3600.0
_REMINDER_SECONDS = 600
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


class InUseError(AdapterError):
    pass


class NoWait(Observer):
    """Raises InUseError where a run would wait for a lock. Sensors and `openetl status` use it."""

    def waiting(self, what: str) -> None:
        raise InUseError(f"A run is using {what}.")


@contextmanager
def using_observer(observer: Observer) -> Iterator[None]:
    """Lets drivers and stores, which are given no observer, tell the user what they wait for."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def current_observer() -> Observer:
    return _observer.get() or Observer()


def announce(message: str) -> None:
    current_observer().info(message)


def wait_for(
    try_lock: Callable[[], bool], what: str, observer: Observer, *, silent_for: float = 0, pause: float = 0.1
) -> None:
    """Polls `try_lock`. Tells the observer after `silent_for` seconds, and again every ten minutes."""
    started, due = time.monotonic(), silent_for
    while not try_lock():
        waited = time.monotonic() - started
        if waited >= due:
            observer.waiting(what)
            due += _REMINDER_SECONDS
        if waited >= LONGEST_WAIT_SECONDS:
            raise AdapterError(
                f"Gave up after waiting {LONGEST_WAIT_SECONDS / 3600:g} hours for another run to finish with {what}. "
                "Stop that run if it is stuck, and run again.",
                ErrorCode.TIMEOUT,
                retryable=False,
            )
        time.sleep(pause)


@contextmanager
def lock_files(paths: Iterable[Path], observer: Observer) -> Iterator[None]:
    with ExitStack() as held:
        # All runs lock in the same order, so that they cannot deadlock.
        for path in sorted(set(paths)):
            lock = FileLock(path.with_name(f".{path.name}.lock"), is_singleton=True)
            wait_for(partial(_try_lock, lock, held), path.name, observer)
        yield


def _try_lock(lock: FileLock, held: ExitStack) -> bool:
    try:
        held.enter_context(lock.acquire(blocking=False))
    except Timeout:
        return False
    except OSError as error:
        folder = Path(lock.lock_file).parent
        raise AdapterError(f"Cannot write in {folder}: {error.strerror}.", ErrorCode.UPLOAD_FAILED) from error
    return True
