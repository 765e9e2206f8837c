"""COPY in both directions, with bounded buffers."""

import selectors
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import psycopg
from psycopg import pq

from openetl_dagster.adapters.databases.postgresql.client import PostgresClient
from openetl_dagster.adapters.databases.postgresql.errors import translated

BLOCK_BYTES = 128 * 1024


def copy_out(client: PostgresClient, select: str, format_: str) -> Iterator[tuple[bytearray, int]]:
    """Gives blocks of whole rows. It calls libpq directly, since psycopg's own loop is half as slow again."""
    connection = client.connection.pgconn
    client.note(statement := f"COPY ({select}) TO STDOUT (FORMAT {format_})")
    with translated(client.failure), selectors.DefaultSelector() as selector:
        selector.register(connection.socket, selectors.EVENT_READ)

        def receive() -> None:
            with client.connection.watchdog.waiting():
                selector.select()
                connection.consume_input()

        # The lock keeps the heartbeat off the connection until libpq reports it as busy.
        with client.connection.lock, client.connection.watchdog.waiting():
            connection.send_query(statement.encode())
            _flush(connection)
        _next_result(connection, receive)
        next_row, block, rows = connection.get_copy_data, bytearray(), 0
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
                receive()
        while _next_result(connection, receive):
            pass
        # The binary trailer comes as one more message.
        yield block, rows - (format_ == "binary")


def copy_in(client: PostgresClient, target: str, format_: str, blocks: Iterable[Any]) -> int:
    client.note(statement := f"COPY {target} FROM STDIN (FORMAT {format_})")
    with translated(client.failure), client.connection.cursor() as cursor:
        with cursor.copy(statement.encode()) as copy:
            for block in blocks:
                copy.write(memoryview(block).cast("B"))
        return cursor.rowcount


def _flush(connection: pq.abc.PGconn) -> None:
    while connection.flush():
        with selectors.DefaultSelector() as selector:
            selector.register(connection.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            selector.select()
        connection.consume_input()


def _next_result(connection: pq.abc.PGconn, receive: Callable[[], None]) -> bool:
    while connection.is_busy():
        receive()
    result = connection.get_result()
    if result is not None and result.status == pq.ExecStatus.FATAL_ERROR:
        if not result.error_field(pq.DiagnosticField.SQLSTATE):
            raise psycopg.OperationalError("the connection was lost")
        raise psycopg.errors.error_from_result(result)
    return result is not None
