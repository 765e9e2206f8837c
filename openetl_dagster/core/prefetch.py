"""Works ahead in threads, so that reading, converting and writing overlap and a stalled read can be interrupted."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_END: Any = object()


def prefetch(items: Iterator[T], *, abort: Callable[[], object] | None = None) -> Generator[T, None, None]:
    """`abort` must wake the thread if the consumer stops early while it is blocked."""
    with ThreadPoolExecutor(1, "openetl-prefetch") as pool:
        ahead = deque([pool.submit(next, items, _END)])
        try:
            while (item := _result(ahead[0])) is not _END:
                ahead.append(pool.submit(next, items, _END))
                ahead.popleft()
                yield item
        finally:
            if abort and not all(future.done() for future in ahead):
                abort()


def interruptible(call: Callable[[], T], abort: Callable[[], object]) -> T:
    with ThreadPoolExecutor(1, "openetl-call") as pool:
        future = pool.submit(call)
        try:
            return _result(future)
        finally:
            if not future.done():
                abort()


def _result(future: Future[T]) -> T:
    # Polars installs a signal handler under which an endless wait never notices Ctrl-C or a cancelled run.
    while not wait([future], timeout=0.2).done:
        pass
    return future.result()


def map_ahead(
    convert: Callable[[T], R], items: Iterable[T], workers: int = 1, *, in_order: bool = True
) -> Generator[R, None, None]:
    """At most `workers` items are under way beside the one that is being used."""
    with ThreadPoolExecutor(workers, "openetl-map") as pool:
        ahead: deque[Future[R]] = deque()

        def take() -> R:
            done = ahead[0] if in_order else wait(ahead, return_when=FIRST_COMPLETED).done.pop()
            ahead.remove(done)
            return _result(done)

        for item in items:
            ahead.append(pool.submit(convert, item))
            if len(ahead) > workers:
                yield take()
        while ahead:
            yield take()
