"""A TCP proxy on loopback that can stop forwarding and close nothing, as a broken tunnel or firewall does.

It can also put a server far away, and count the round trips to it.
"""

import select
import socket
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress

from tests.support.servers import HOST


class Proxy:
    def __init__(self, server_port, latency=0):
        """`latency` is the seconds that a round trip takes longer, whatever its size."""
        self._latency = latency
        self._server_port, self._listener = server_port, socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._links, self._trigger = [], None
        # How many times a trigger has fired.
        self.stalls = 0
        # Seconds to pause after each 16 kB, for a slow network.
        self.delay = 0
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def round_trips(self):
        """How often a client has sent first, or sent after having received, over all connections so far."""
        return sum(link.round_trips for link in self._links)

    def stall(self):
        """Stalls the connections that are open now. Later ones work."""
        for link in self._links:
            link.stalled = True

    def stall_after(self, *, received=None, sent=None, seeing=None, everything=False, hang_up=False):
        """Once: stalls the first connection whose client has received or sent that many bytes, or sends `seeing`.

        `everything` stalls the other open connections with it. With `hang_up` the client's side is closed, and only
        the server believes that the connection is still there.
        """
        self._trigger = (received, sent, seeing, everything, hang_up)

    def close(self):
        for one in [self._listener, *(end for link in self._links for end in (link.client, link.server))]:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                link = _Link(client, socket.create_connection((HOST, self._server_port)))
                self._links.append(link)
                for ends in ((link.client, link.server), (link.server, link.client)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._forward, args=(link, *ends), daemon=True).start()

    def _forward(self, link, origin, destination):
        count = 0
        with suppress(OSError):
            for data in self._chunks(link, origin):
                count += len(data)
                self._fire(link, origin is link.client, count, data)
                if link.stalled:
                    return
                # Before the other side can answer.
                link.count(origin is link.client)
                destination.sendall(data)
                time.sleep(self.delay)
        if not link.stalled:
            with suppress(OSError):
                destination.shutdown(socket.SHUT_RDWR)

    def _chunks(self, link, origin):
        if not self._latency:
            return iter(lambda: origin.recv(2**14 if self.delay else 2**16), b"")
        # TCP's own handshake takes a round trip before the client can send.
        return _held(origin, self._latency / 2, link.opened + self._latency)

    def _fire(self, link, from_client, count, data):
        if (trigger := self._trigger) is None:
            return
        received, sent, seeing, everything, hang_up = trigger
        limit = sent if from_client else received
        if (limit is not None and count > limit) or (from_client and seeing and seeing in data):
            self._trigger, link.stalled = None, True
            self.stalls += 1
            if everything:
                self.stall()
            for one in self._links if hang_up else ():
                if one.stalled:
                    with suppress(OSError):
                        one.client.shutdown(socket.SHUT_RDWR)
                    one.client.close()


def _held(origin, seconds, earliest):
    """Gives each chunk that long after it came, and reads on meanwhile, so that the throughput has no cap."""
    waiting, is_open = deque(), True
    time.sleep(max(earliest - time.monotonic(), 0))
    arrivals = select.poll()
    arrivals.register(origin, select.POLLIN)
    while waiting or is_open:
        left = waiting[0][0] - time.monotonic() if waiting else None
        if waiting and left <= 0:
            yield waiting.popleft()[1]
        # `poll` rounds up to whole milliseconds, so the last one is slept.
        elif waiting and (left < 0.001 or not is_open):
            time.sleep(left)
        elif arrivals.poll(left and int(left * 1000)):
            if is_open := bool(data := origin.recv(2**22)):
                waiting.append((time.monotonic() + seconds, data))
            # In a stream, a short pause lets small chunks gather, which saves most of the CPU.
            if 2**13 <= len(data) < 2**18:
                time.sleep(0.0005)


class _Link:
    def __init__(self, client, server):
        self.client, self.server, self.stalled = client, server, False
        self.opened, self.round_trips, self._client_sent_last = time.monotonic(), 0, False

    def count(self, from_client):
        if from_client and not self._client_sent_last:
            self.round_trips += 1
        self._client_sent_last = from_client


@contextmanager
def proxy_to(server_port, latency=0):
    proxy = Proxy(server_port, latency)
    try:
        yield proxy
    finally:
        proxy.close()


def quick_stalls(monkeypatch, seconds=0.6):
    """Makes a stall take this long to notice."""
    monkeypatch.setattr("openetl_dagster.runtime.connections.stalls.STALL_SECONDS", seconds)
