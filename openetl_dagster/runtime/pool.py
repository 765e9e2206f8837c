"""Lets the tables of one run reuse database connections, and enforces each credential's `max_connections`."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from openetl_dagster.config.pipeline import Connector
from openetl_dagster.runtime.locks import using_observer, wait_for
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.runtime.store import open_store
from openetl_dagster.types.errors import invalid_config

# A source reads over one connection and streams over another.
SOURCE_CONNECTIONS = 2


class Capped(Protocol):
    """The part of an adapter's Connection that says which cap it counts towards."""

    @property
    def max_connections(self) -> int | None: ...

    @property
    def connector(self) -> Connector | None: ...

    @property
    def directory(self) -> Path: ...


class _Pool(threading.local):
    def __init__(self) -> None:
        self.users = 0
        self.idle: list[tuple[Hashable, Any, Callable[[], object]]] = []
        # The share of each credential's cap that this thread holds, for its idle connections too.
        self.share, self.slots = Counter[str](), ExitStack()

    def empty(self) -> None:
        while self.idle:
            self.idle.pop()[2]()
        self.share.clear()
        self.slots.close()


_pool = _Pool()


@contextmanager
def pooling() -> Iterator[None]:
    """Keeps the connections that this thread gives back, until the outermost `pooling` block ends."""
    _pool.users += 1
    try:
        yield
    finally:
        _pool.users -= 1
        if not _pool.users:
            _pool.empty()


def take(key: Hashable) -> Any:
    """An idle connection, or None. The caller must check that the connection is still alive."""
    keys = [its_key for its_key, *_ in _pool.idle]
    return _pool.idle.pop(keys.index(key))[1] if key in keys else None


def give(key: Hashable, connection: Any, close: Callable[[], object], reset: Callable[[], bool]) -> None:
    """Pools or closes a connection. `reset` must end its transaction, free its locks, and say whether that worked."""
    if _pool.users and reset():
        _pool.idle.append((key, connection, close))
    else:
        close()


@contextmanager
def within_caps(uses: Sequence[tuple[Capped, int]], observer: Observer) -> Iterator[None]:
    """Waits until each credential has room for that many connections."""
    needs, caps = Counter[str](), dict[str, int]()
    for connection, count in uses:
        if connection.max_connections and connection.connector:
            needs[name := str(connection.connector.credential_id)] += count
            caps[name] = connection.max_connections
    for name in (name for name in needs if needs[name] > caps[name]):
        raise invalid_config(
            f'This needs {needs[name]} connections, and "{name}" has max_connections: {caps[name]}. '
            "Raise that, or lower streaming.readers."
        )

    def try_all() -> bool:
        # All or nothing, so that runs cannot deadlock.
        _pool.empty()
        with ExitStack() as held:
            store = held.enter_context(closing(open_store(uses[0][0].directory)))
            for name, count in needs.items():
                free = (n for n in range(caps[name]) if store.try_lock(f"connections/{name}/{n}", held))
                if any(next(free, None) is None for _ in range(count)):
                    return False
            _pool.share, _pool.slots = needs, held.pop_all()
        return True

    with pooling(), using_observer(observer):
        if needs - _pool.share:
            wait_for(try_all, f"the connections of {' and '.join(needs)}", observer)
        yield
