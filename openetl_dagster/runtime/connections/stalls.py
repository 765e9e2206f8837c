"""Notices a connection that has gone silent without closing, as behind a proxy that stopped forwarding.

A timeout cannot tell that from a slow query. So while a call waits in silence, the server is asked over another
connection whether it is still working on it. If it is not, the socket is shut down, and the call fails with an error
that is retried.
"""

import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from openetl_dagster.types.errors import AdapterError, ErrorCode

T = TypeVar("T")
Fallback = TypeVar("Fallback")

# A call may wait this long while no byte moves and the server does no work for it. The other times derive from it.
STALL_SECONDS = 45.0
# The same, where the server cannot say whether it is working.
_UNSURE_SECONDS = 3600.0
# Where Linux keeps the counts of bytes sent and received in `struct tcp_info`.
_BYTE_COUNTS = slice(120, 136)


class StalledError(AdapterError):
    pass


@dataclass
class _Call:
    is_brief: bool
    # When the call last showed a sign of life.
    alive_at: float = field(default_factory=time.monotonic)
    checked_at: float = 0
    traffic: list[bytes] | None = None


class Watchdog:
    """Watches one connection, which makes one call at a time.

    `sockets` gives the connection's file descriptors. `is_working` asks the server over a new connection, and gives
    None if the server is there but cannot say. `on_stall` may end the server's side, which would keep its locks.
    Both run in other threads. If they raise or hang, the server counts as not working.
    """

    def __init__(
        self,
        server: str,
        sockets: Callable[[], Iterable[int]],
        is_working: Callable[[], bool | None],
        on_stall: Callable[[], object] = lambda: None,
    ) -> None:
        self._server, self._sockets, self._is_working, self._on_stall = server, sockets, is_working, on_stall
        self._call: _Call | None = None
        self.has_stalled = False
        self._closed = threading.Event()
        repeat(self._check, STALL_SECONDS / 18, self._closed)

    def close(self) -> None:
        self._closed.set()

    @contextmanager
    def waiting(self, *, brief: bool = False) -> Iterator[None]:
        """Wrap each call that may block in this. A `brief` call gets a few seconds, and the server is not asked."""
        # Cleaning up after one stalled connection must not take as long again for each of the others.
        outer, self._call = self._call, _Call(brief or isinstance(sys.exception(), StalledError))
        try:
            yield
        except Exception:
            if not self.has_stalled:
                raise
            raise StalledError(
                f"The connection to {self._server} has stalled: nothing arrives, and the server is not working on "
                "our request. If this repeats, check the proxy, tunnel or firewall in between.",
                ErrorCode.TIMEOUT,
            ) from None
        finally:
            self._call = outer

    def cut(self) -> None:
        """Makes the call that is waiting fail at once."""
        self._each_socket(lambda one: one.shutdown(socket.SHUT_RDWR))

    def _check(self) -> None:
        if (call := self._call) is None:
            return
        traffic, now = self._traffic(), time.monotonic()
        if call.traffic not in (None, traffic):
            call.alive_at = now
        call.traffic = traffic
        if call.is_brief:
            limit = STALL_SECONDS / 9
        elif now - max(call.alive_at, call.checked_at) < STALL_SECONDS / 3:
            return
        else:
            call.checked_at = now
            answer = with_timeout(self._is_working, False)
            if answer or self._traffic() != traffic:
                call.alive_at = time.monotonic()
            limit = _UNSURE_SECONDS if answer is None else STALL_SECONDS
        if call is self._call and time.monotonic() - call.alive_at >= limit:
            self.has_stalled = True
            with_timeout(self._on_stall, None)
            self.cut()

    def _traffic(self) -> list[bytes]:
        """Changes while bytes move, however slowly. On other systems only the end of a call shows that."""
        if sys.platform != "linux":
            return []
        return self._each_socket(lambda one: one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)[_BYTE_COUNTS])

    def _each_socket(self, action: Callable[[socket.socket], T]) -> list[T]:
        results = []
        # The driver may have closed the connection meanwhile, and each driver has its own error for that.
        with suppress(Exception):
            for descriptor in self._sockets():
                with suppress(OSError), borrowed(descriptor) as one:
                    results.append(action(one))
        return results


@contextmanager
def borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Wraps a driver's socket, without closing it or changing its blocking mode."""
    # The flag only tells Python not to change the mode, as it would where a default timeout is set.
    one = socket.socket(type=socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0), fileno=descriptor)
    try:
        yield one
    finally:
        one.detach()


def with_timeout(call: Callable[[], T], otherwise: Fallback, *, share: float = 1) -> T | Fallback:
    """Makes a call over a network that may be stalled too. Gives `otherwise` if it fails or takes too long.

    A call that runs inside another such call takes only a `share` of the time.
    """
    results: list[T | Fallback] = [otherwise]

    def run() -> None:
        with suppress(Exception):
            results.append(call())

    thread = threading.Thread(target=run, name="openetl-timeout", daemon=True)
    thread.start()
    thread.join(max(STALL_SECONDS / 4.5, 2) * share)
    return results[-1]


def repeat(method: Callable[[], None], seconds: float, until: threading.Event) -> None:
    """Calls a method in the background, until the event is set or its object is gone."""
    reference = weakref.WeakMethod(method)

    def run() -> None:
        while not until.wait(seconds) and (alive := reference()):
            alive()
            del alive

    threading.Thread(target=run, name="openetl-watchdog", daemon=True).start()
