"""Stored fingerprints hash a server's host and port, so each test server is reached through a fixed port."""

import errno
import socket
import threading
from contextlib import contextmanager, suppress

from tests.support.servers import HOST, wait_until

# Below the range from which the system hands out free ports.
PORTS = {"postgresql": 24801, "mysql": 24802, "mongodb": 24803, "elasticsearch": 24804, "s3": 24805, "api": 24806}


@contextmanager
def forwarded(kind, real_port):
    """Gives the fixed port. Only one process can listen on it, so other workers and checkouts wait for their turn."""
    with wait_until(lambda: _listen(PORTS[kind]), 300, f"port {PORTS[kind]} to be free") as listener:
        listener.settimeout(0.02)
        done = threading.Event()
        accepting = threading.Thread(target=_accept, args=[listener, real_port, done], daemon=True)
        accepting.start()
        try:
            yield PORTS[kind]
        finally:
            done.set()
            accepting.join()


def _listen(port):
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None


def _accept(listener, real_port, done):
    while not done.is_set():
        with suppress(TimeoutError):
            threading.Thread(target=_relay, args=[listener.accept()[0], real_port], daemon=True).start()


def _relay(client, real_port):
    with client, socket.create_connection((HOST, real_port)) as server:
        replies = threading.Thread(target=_copy, args=[server, client], daemon=True)
        replies.start()
        _copy(client, server)
        replies.join()


def _copy(sender, receiver):
    with suppress(OSError):
        receiver.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := sender.recv(2**16):
            receiver.sendall(data)
    with suppress(OSError):
        receiver.shutdown(socket.SHUT_RDWR)
