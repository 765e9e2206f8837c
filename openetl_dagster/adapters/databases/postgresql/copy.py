"""COPY in both directions, with bounded buffers."""

import selectors
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg import pq

from openetl_dagster.adapters.databases.postgresql.client import PostgresClient
from openetl_dagster.adapters.databases.postgresql.errors import translated
from openetl_dagster.types.errors import AdapterError

BLOCK_BYTES = 128 * 1024


def copy_out(client: PostgresClient, select: str, format_: str) -> Iterator[tuple[bytearray, int]]:
    """Gives blocks of whole rows. It calls libpq directly, since psycopg's own loop is half as slow again."""
    with _copying(client, f"COPY ({select}) TO STDOUT (FORMAT {format_})") as wire:
        next_row, block, rows = wire.libpq.get_copy_data, bytearray(), 0
        while True:
            size, row = next_row(1)
            if size > 0:
                block += row
                rows += 1
            elif size < 0:
                break
            elif len(block) >= BLOCK_BYTES:
                yield block, rows
                block, rows = bytearray(), 0
            else:
                wire.wait(selectors.EVENT_READ)
        wire.results()
        # The binary trailer comes as one more message.
        yield block, rows - (format_ == "binary")


def copy_in(client: PostgresClient, target: str, format_: str, blocks: Iterable[Any]) -> int:
    """It calls libpq directly, since psycopg cannot send other statements in front of a COPY."""
    with _copying(client, f"COPY {target} FROM STDIN (FORMAT {format_})") as wire:
        try:
            for block in blocks:
                data = memoryview(block).cast("B")
                for start in range(0, len(data), BLOCK_BYTES):
                    wire.send(wire.libpq.put_copy_data, data[start : start + BLOCK_BYTES])
        except Exception:
            # The connection may go on to other statements, once the server has dropped these rows.
            with suppress(psycopg.Error, AdapterError):
                wire.send(wire.libpq.put_copy_end, b"the load has failed")
                wire.results()
            raise
        wire.send(wire.libpq.put_copy_end, None)
        return wire.results().command_tuples or 0


class _Wire:
    """Waits for libpq, which must not block, where the watchdog can see it."""

    def __init__(self, client: PostgresClient, selector: selectors.BaseSelector) -> None:
        self.libpq, self._watchdog, self._selector = client.connection.pgconn, client.connection.watchdog, selector
        self._socket = self.libpq.socket
        selector.register(self._socket, selectors.EVENT_READ)

    def wait(self, events: int) -> None:
        self._selector.modify(self._socket, events)
        with self._watchdog.waiting():
            # A thread notices that its run is being stopped only between two waits.
            while not self._selector.select(0.2):
                pass
            self.libpq.consume_input()

    def send(self, put: Callable[[Any], int | None], data: Any) -> None:
        while put(data) == 0:
            self.wait(selectors.EVENT_READ | selectors.EVENT_WRITE)
        while self.libpq.flush():
            self.wait(selectors.EVENT_READ | selectors.EVENT_WRITE)

    def results(self) -> pq.abc.PGresult:
        """Reads up to the start of a COPY or the end of the message, and gives the last result."""
        results: list[pq.abc.PGresult] = []
        while not results or results[-1].status not in (pq.ExecStatus.COPY_IN, pq.ExecStatus.COPY_OUT):
            try:
                while self.libpq.is_busy():
                    self.wait(selectors.EVENT_READ)
            except psycopg.OperationalError:
                # A server that ends the session has said why.
                if not results or results[-1].status != pq.ExecStatus.FATAL_ERROR:
                    raise
                break
            if (result := self.libpq.get_result()) is None:
                break
            results.append(result)
        for failed in (one for one in results if one.status == pq.ExecStatus.FATAL_ERROR):
            if not failed.error_field(pq.DiagnosticField.SQLSTATE):
                raise psycopg.OperationalError("the connection was lost")
            raise psycopg.errors.error_from_result(failed)
        return results[-1]


@contextmanager
def _copying(client: PostgresClient, statement: str) -> Iterator[_Wire]:
    client.note(statement)
    with translated(client.failure), selectors.DefaultSelector() as selector:
        wire = _Wire(client, selector)
        # The lock keeps the heartbeat off the connection until libpq reports it as busy.
        with client.connection.lock:
            wire.send(wire.libpq.send_query, client.after_deferred(statement))
        wire.results()
        yield wire
