"""Makes runs on one table or file wait for each other. The system frees these locks when a process dies."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from openetl_dagster.core.errors import AdapterError, ErrorCode
from openetl_dagster.core.metrics import Observer


class InUseError(AdapterError):
    pass


class Impatient(Observer):
    """For those who only look, and would rather give up than wait for a run."""

    def waiting(self, what: str) -> None:
        raise InUseError(f"A run is using {what}.")


def wait_for(try_lock: Callable[[], bool], what: str, observer: Observer) -> None:
    if not try_lock():
        observer.waiting(what)
        while not try_lock():
            time.sleep(0.1)


@contextmanager
def lock_files(paths: Iterable[Path], observer: Observer) -> Iterator[None]:
    with ExitStack() as held:
        # One order for all, so that two runs never wait for each other.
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
