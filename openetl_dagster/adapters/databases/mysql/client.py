"""A PyMySQL connection that can be interrupted and notices stalls. All use of the driver's packets is here."""

import math
import ssl
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import pymysql
from pymysql.constants import CLIENT, COMMAND, CR

from openetl_dagster.adapters.databases.mysql import MySqlConfig
from openetl_dagster.adapters.databases.mysql.dialect import MySqlDialect
from openetl_dagster.adapters.databases.mysql.errors import connect_error, translated
from openetl_dagster.adapters.databases.mysql.login import login
from openetl_dagster.adapters.databases.mysql.packets import Rows, read_rows
from openetl_dagster.adapters.databases.mysql.server_session import ServerSession
from openetl_dagster.core.adapter import Connection
from openetl_dagster.runtime import pool
from openetl_dagster.runtime.connections import stalls
from openetl_dagster.runtime.threads import interruptible, prefetch
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config

T = TypeVar("T")
SORTED_BYTES = 16384
_PACKET_BYTES = 2**16
_RESET_CONNECTION = 0x1F
# The server ends a session of ours that is idle for this long. A live run's never is, since it sends a heartbeat.
IDLE_SECONDS = 600
_LOCK_WAIT_SECONDS = 3600
_SETTINGS = (
    f"SET time_zone = '+00:00', sql_select_limit = {2**64 - 1}, sql_safe_updates = 0, sql_auto_is_null = 0, "
    f"max_sort_length = {SORTED_BYTES}, sort_buffer_size = {2**23}, sql_quote_show_create = 1, sql_notes = 1, "
    f"lock_wait_timeout = CAST(LEAST(@@lock_wait_timeout, {_LOCK_WAIT_SECONDS}) AS UNSIGNED), "
    # A read stands still while the target waits for a lock.
    f"net_write_timeout = {2 * _LOCK_WAIT_SECONDS}"
)
_WRITING_MODE = "STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION"
# A source keeps only these of the server's SQL modes, since they decide how a custom query is parsed.
_SYNTAX_MODES = ("ANSI_QUOTES", "PIPES_AS_CONCAT", "NO_BACKSLASH_ESCAPES", "IGNORE_SPACE", "NO_UNSIGNED_SUBTRACTION")


class _Driver(pymysql.Connection):
    def _create_ssl_ctx(self, given: Any) -> Any:
        if given:
            return given
        # With sslmode=prefer nothing is verified, yet PyMySQL would take 30 ms to load the system's certificates.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    def receive(self: Any, buffer: memoryview) -> int:
        with suppress(OSError):
            # `readinto1` would wait for more, even with the whole result in the file's buffer.
            if data := self._rfile.read1(min(len(buffer), 4 * _PACKET_BYTES)):
                buffer[: len(data)] = data
                return len(data)
        self._force_close()
        raise pymysql.OperationalError(CR.CR_SERVER_LOST, "Lost connection to MySQL server during query")


class MySqlClient(MySqlDialect):
    def __init__(self, connection: Connection[MySqlConfig], *, writes: bool) -> None:
        self.trace, self._writes, self._timeout = connection.trace, writes, connection.timeout.total_seconds()
        self.failure = ErrorCode.UPLOAD_FAILED if writes else ErrorCode.DOWNLOAD_FAILED
        self._login = login(connection.credentials, connection.directory)
        self.schema = connection.config.schema_ or self._login["database"]
        if not self.schema:
            raise invalid_config("Name the MySQL database: set database in the vault, or config.schema.")
        if not writes:
            self._login["database"] = self.schema
        # Whether this connection holds no lock or snapshot, so that a new one can take its place.
        self.is_replaceable = not writes
        self._pooled_as = (connection.credentials, connection.directory, self._login["database"], writes)
        # Held while the driver is in use, so that the heartbeat keeps out.
        self._busy, self._is_streaming, self._used_at = threading.Lock(), False, time.monotonic()
        self._closed = threading.Event()
        self._open()
        stalls.repeat(self._heartbeat, IDLE_SECONDS / 40, self._closed)

    def _open(self) -> None:
        while (idle := pool.take(self._pooled_as)) and not _reset(idle):
            _hang_up(idle)
        self.driver, self._abandoned = idle or self._connect(self._timeout), False
        driver, login = self.driver, repr([self._login[key] for key in ("host", "port", "user")])
        session = self._server_session = ServerSession(login, partial(self._connect, min(self._timeout, 5)))
        driver._read_timeout = self._timeout
        session.end_abandoned(driver)
        self._watchdog = stalls.Watchdog("MySQL", lambda: [driver._sock.fileno()], session.is_working, session.end)
        with translated(self.failure), driver.cursor() as cursor:
            variables = "@@hostname, @@sql_mode, @@lower_case_table_names, @@max_allowed_packet, @@local_infile"
            cursor.execute(f"SELECT version(), {variables}")
            version, host, mode, self.folds_tables, self.max_packet, self.takes_files = cursor.fetchone()
        # From here on, the watchdog tells a slow answer from a dead connection.
        driver._read_timeout = None
        self.is_mariadb = "MariaDB" in version
        mode = _WRITING_MODE if self._writes else ",".join(name for name in _SYNTAX_MODES if name in mode.split(","))
        # A bulk load is sent from memory, so the server hears nothing only if the connection has stalled.
        limits = f"net_read_timeout = {math.ceil(stalls.STALL_SECONDS)}, wait_timeout = {IDLE_SECONDS}"
        settings = f"{_SETTINGS}, {limits}, sql_mode = '{mode}'"
        try:
            session.host = host
            self.run(f"{settings}, @_openetl = {session.lock_sql}")
        except AdapterError as error:
            if error.retryable:
                raise
            # Some clusters have no named locks.
            session.host = None
            self.run(settings)
        if self.is_mariadb and self._writes:
            # The subquery cache ignores letter case, and would answer for `a` with its result for `A`.
            self.run("SET optimizer_switch = 'subquery_cache=off'")

    def _connect(self, timeout: float) -> Any:
        try:
            # The flag offers bulk loads. `local_infile` stays off, so the driver opens no file for any server.
            return _Driver(
                **self._login,
                client_flag=CLIENT.LOCAL_FILES if self._writes else 0,
                charset="utf8mb4",
                autocommit=True,
                connect_timeout=timeout,
                read_timeout=timeout,
                program_name="openetl",
            )
        except pymysql.Error as error:
            raise connect_error(error, f"{self._login['host']}:{self._login['port']}") from None

    def stream_login(self) -> dict[str, Any]:
        """The driver's arguments for a connection that reads the binlog."""
        timeout = f"SET net_write_timeout = {IDLE_SECONDS}"
        tls = {"ssl": self.driver.ctx} if self.driver._secure else {"ssl_disabled": True}
        # The server sends its log without a pause, so silence is a stall.
        limits = {"connect_timeout": self._timeout, "read_timeout": stalls.STALL_SECONDS}
        return {**self._login, **tls, **limits, "database": None, "init_command": timeout}

    def close(self) -> None:
        self._closed.set()
        self._hand_back()

    def _hand_back(self) -> None:
        driver, session = self.driver, self._server_session

        def hang_up() -> None:
            if not driver.open:
                session.abandon()
            _hang_up(driver)

        if self._busy.locked():
            # A heartbeat is under way, and may never be answered.
            self._watchdog.cut()
            self._abandoned = True
        with self._busy:
            pool.give(self._pooled_as, driver, hang_up, lambda: not self._abandoned and _reset(driver))
        self._watchdog.close()

    def run(self, sql: str, noted: str = "") -> Any:
        """Gives the cursor, with its rows fetched. `noted` is logged in place of a statement that holds rows."""
        self._ready(noted or sql)
        cursor = self.driver.cursor()
        self._wait_for(lambda: cursor.execute(sql))
        return cursor

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        return list(self.run(sql).fetchall())

    def send(self, sql: str, data: memoryview) -> tuple[int, int]:
        """Answers LOAD DATA LOCAL with `data`, whatever file is asked for. Gives the counts of rows and warnings."""

        def exchange() -> tuple[int, int]:
            self.driver._execute_command(COMMAND.COM_QUERY, sql)
            self.driver._read_packet()
            step = min(_PACKET_BYTES, self.max_packet // 2)
            for start in range(0, len(data), step):
                self.driver.write_packet(bytes(data[start : start + step]))
            self.driver.write_packet(b"")
            answer = self.driver._read_ok_packet()
            return answer.affected_rows, answer.warning_count

        self._ready(sql)
        return self._wait_for(exchange)

    def stream(self, sql: str, batch_size: int) -> Generator[Rows, None, None]:
        self._ready(sql)
        finished = False

        def blocks() -> Iterator[Rows]:
            nonlocal finished
            with self._in_use():
                self.driver.query(sql, unbuffered=True)
                # From here on we read the rows, so the driver must not wait for them.
                self.driver._result.unbuffered_active, self._is_streaming = False, True
            received = read_rows(self.driver.receive, batch_size)
            while not finished:
                with self._in_use():
                    if (rows := next(received, None)) is None:
                        finished, self._is_streaming = True, False
                if rows:
                    yield rows

        def stop() -> None:
            if not finished:
                self._abandon()

        try:
            with closing(prefetch(blocks(), abort=stop)) as ahead:
                yield from ahead
        finally:
            stop()

    def _ready(self, sql: str) -> None:
        self.note(sql)
        if self._abandoned and self.is_replaceable:
            self._hand_back()
            self._is_streaming = False
            self._open()

    def _wait_for(self, call: Callable[[], T]) -> T:
        return interruptible(self._in_use()(call), self._abandon)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._busy, self._watchdog.waiting(), translated(self.failure):
            try:
                yield
            finally:
                self._used_at = time.monotonic()

    def _heartbeat(self) -> None:
        if time.monotonic() - self._used_at < IDLE_SECONDS / 40 or not self._busy.acquire(blocking=False):
            return
        try:
            if not (self._is_streaming or self._abandoned or self._closed.is_set()):
                with suppress(AdapterError, pymysql.Error), self._watchdog.waiting():
                    self.driver.ping(reconnect=False)
        finally:
            self._busy.release()

    def _abandon(self) -> None:
        """Cuts the connection and kills its session, which would otherwise keep running and hold its locks."""
        if not self._abandoned:
            self._abandoned = True
            self._watchdog.cut()
            self._server_session.end()


def _reset(driver: Any) -> bool:
    """Ends the connection's transaction, and drops its locks, temporary tables and settings."""
    driver._read_timeout = max(stalls.STALL_SECONDS / 9, 1)
    with suppress(pymysql.Error):
        driver._execute_command(_RESET_CONNECTION, b"")
        driver._read_ok_packet()
        driver.query("SET NAMES utf8mb4, autocommit = 1")
        return True
    return False


def _hang_up(driver: Any) -> None:
    with suppress(pymysql.Error):
        driver.close()
