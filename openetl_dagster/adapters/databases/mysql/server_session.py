"""The server's side of a connection: tells whether it is still working, and kills it once we have lost it."""

import secrets
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import copy_context
from typing import Any

import pymysql

from openetl_dagster.runtime.locks import announce
from openetl_dagster.types.errors import AdapterError

# What MySQL and MariaDB call the states in which they wait for the client.
_ON_THE_NETWORK = ("Sending to client", "Receiving from client", "Writing to net", "Reading from net")
_TOO_MANY_CONNECTIONS = (1040, 1203, 1226)
# By login: the sessions that the server may still have, with their locks, although this process has left them.
_abandoned: defaultdict[str, set[str]] = defaultdict(set)


class ServerSession:
    """The session holds a lock with a random name, by which another connection can find it.

    A connection id would not do: after a restart, or behind a proxy, someone else's session may have that id.
    """

    def __init__(self, login: str, connect: Callable[[], Any]) -> None:
        self._login, self._connect, self._name = login, connect, f"'openetl session {secrets.token_hex(16)}'"
        self.lock_sql = f"GET_LOCK({self._name}, 0)"
        # The server that holds the lock. None until it is taken, and where the server has no such locks.
        self.host: str | None = None
        self._context, self._state = copy_context(), ""

    def abandon(self) -> None:
        """The next connection with this login will end the session."""
        _abandoned[self._login].add(self._name)

    def end(self) -> None:
        self.abandon()
        with suppress(AdapterError), closing(self._connect()) as other:
            self.end_abandoned(other)

    def end_abandoned(self, driver: Any) -> None:
        for name in list(_abandoned[self._login]):
            try:
                driver.query(f"KILL CONNECTION IS_USED_LOCK({name})")
            except pymysql.Error:
                if not driver.open:
                    return
            _abandoned[self._login].discard(name)

    def is_working(self) -> bool | None:
        try:
            other = self._connect()
        except AdapterError as error:
            return None if error.context.get("errno") in _TOO_MANY_CONNECTIONS else False
        with closing(other), other.cursor() as cursor:
            cursor.execute("SELECT @@hostname")
            # A load balancer may have led us to another server.
            if cursor.fetchone()[0] != self.host:
                return None
            ours = f"information_schema.processlist WHERE id = IS_USED_LOCK({self._name})"
            cursor.execute(f"SELECT command, state FROM {ours}")
            command, state = cursor.fetchone() or ("Sleep", "")
        if state and state != self._state and state.startswith("Waiting for"):
            self._context.copy().run(announce, f"MySQL says: {state}.")
        self._state = state
        return command != "Sleep" and state not in _ON_THE_NETWORK
