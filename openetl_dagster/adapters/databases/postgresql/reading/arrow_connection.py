"""The second connection of a source, over which ADBC streams rows as Arrow."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import adbc_driver_manager
import adbc_driver_postgresql
import pyarrow as pa

from openetl_dagster.adapters.databases.postgresql.client import PostgresClient
from openetl_dagster.runtime import pool
from openetl_dagster.runtime.connections import stalls
from openetl_dagster.runtime.connections.postgres import PostgresBackend
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.errors import AdapterError

_BATCH_BYTES = 8 * 2**20


class ArrowConnection:
    def __init__(self, client: PostgresClient) -> None:
        self._backend, self._opened, self._is_aborted = PostgresBackend(client.dsn), ExitStack(), False
        self._backend.started = client.connection.backend.started
        # ADBC does not expose its socket, so we look for the socket to this server that appears while it connects.
        port = client.connection.info.port
        before, self._own = _sockets_to(port), set[tuple[int, int]]()
        self._is_connecting = True

        def sockets() -> list[int]:
            present = _sockets_to(port)
            return [descriptor for descriptor, _ in (present - before if self._is_connecting else present & self._own)]

        self._watchdog = self._backend.watchdog(sockets)
        self._opened.callback(self._watchdog.close)
        try:
            with self._watchdog.waiting():
                database = self._opened.enter_context(adbc_driver_postgresql.connect(client.dsn))
                self._driver = self._opened.enter_context(adbc_driver_manager.AdbcConnection(database))
        except BaseException:
            self.close()
            raise
        self._own, self._is_connecting = _sockets_to(port) - before, False

    def start(self, client: PostgresClient, statements: list[str]) -> None:
        for sql in [f"SELECT {self._backend.setup()}, {client.settings}", *statements]:
            self.execute(sql)

    def execute(self, sql: str, *, brief: bool = False) -> None:
        with self._watchdog.waiting(brief=brief), adbc_driver_manager.AdbcStatement(self._driver) as statement:
            statement.set_sql_query(sql)
            statement.execute_update()

    def try_to(self, sql: str) -> bool:
        with suppress(adbc_driver_manager.Error, AdapterError):
            self.execute(sql, brief=True)
            return True
        return False

    def read(self, select: str) -> Batches:
        with adbc_driver_manager.AdbcStatement(self._driver) as statement:
            hint = adbc_driver_postgresql.StatementOptions.BATCH_SIZE_HINT_BYTES
            statement.set_options(**{hint.value: str(_BATCH_BYTES)})
            statement.set_sql_query(select)
            with self._watchdog.waiting():
                reader = pa.RecordBatchReader.from_stream(statement.execute_query()[0])
            with reader:
                while True:
                    with self._watchdog.waiting():
                        batch = next(reader, None)
                    if batch is None:
                        return
                    yield batch

    def abort(self) -> None:
        """Wakes a read that is waiting. The driver's own cancel would hang if the network has stalled."""
        if not self._is_aborted:
            self._is_aborted = True
            stalls.with_timeout(self._backend.end, None)
            # Several sockets mean that another thread was connecting too, and its read must not be cut.
            if len(self._own) == 1:
                self._watchdog.cut()

    def abandon(self) -> None:
        self._backend.abandon()
        self.close()

    def close(self) -> None:
        self._opened.close()


@contextmanager
def connected(client: PostgresClient, statements: list[str]) -> Iterator[ArrowConnection]:
    """A connection from the pool or a new one, on which the statements have run."""
    key = ("adbc", client.dsn)
    while (idle := pool.take(key)) and not idle.try_to("SELECT 1"):
        idle.abandon()
    connection: ArrowConnection = idle or ArrowConnection(client)
    try:
        connection.start(client, statements)
        yield connection
    except BaseException:
        connection.abandon()
        raise
    pool.give(key, connection, connection.close, lambda: connection.try_to("ROLLBACK"))


def _sockets_to(port: int) -> set[tuple[int, int]]:
    """This process's sockets to the port. Each comes with its inode, since descriptors are reused."""
    found = set()
    for descriptor in (int(path.name) for path in Path("/dev/fd").glob("*")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                with stalls.borrowed(descriptor) as one:
                    peer = one.getpeername()
                if peer[1] == port if isinstance(peer, tuple) else str(peer).endswith(f".s.PGSQL.{port}"):
                    found.add((descriptor, status.st_ino))
    return found
