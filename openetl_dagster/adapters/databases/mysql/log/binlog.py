"""Positions in the binlog, and reading its events."""

import logging
import re
import secrets
import time
from collections.abc import Collection, Generator, Iterable
from contextlib import closing
from typing import Any, NamedTuple

import pymysql
from pymysqlreplication import BinLogStreamReader
from pymysqlreplication import event as events
from pymysqlreplication.row_event import PartialUpdateRowsEvent

from openetl_dagster.adapters.databases.mysql.errors import translated
from openetl_dagster.adapters.databases.mysql.reader import MySqlReader
from openetl_dagster.types.errors import AdapterError, ErrorCode

# A table's database and name, in lower case. If two tables differ only in case, that costs only a needless lookup.
TableName = tuple[str, str]
FIRST_OFFSET = 4
_SETTLING_SECONDS = 2
# An incident, a compressed transaction, and MariaDB's compressed events. Any table may have changed in them.
_OPAQUE = (26, 40, *range(165, 172))
_ALWAYS = (
    events.FormatDescriptionEvent,
    events.QueryEvent,
    events.XidEvent,
    events.ExecuteLoadQueryEvent,
    events.NotImplementedEvent,
    PartialUpdateRowsEvent,
)
_CHANGES_NO_ROW = re.compile(r"\s*(BEGIN|COMMIT|ROLLBACK|SAVEPOINT|XA|GRANT|REVOKE|ANALYZE|OPTIMIZE|FLUSH)\b", re.I)
# A statement is logged in its client's character set, and the library escapes what is not UTF-8.
_UNDECODED = re.compile(r"\\x[89a-f][0-9a-f]")

# The library warns about missing metadata that we do not need.
logging.getLogger("pymysqlreplication").addHandler(logging.NullHandler())


class Coordinates(NamedTuple):
    """A position in the binlog. Positions compare in the order of the log."""

    number: int
    offset: int
    file: str

    @classmethod
    def at(cls, file: str, offset: int | str) -> "Coordinates":
        return cls(int(file.rpartition(".")[2]), int(offset), file)


class UnreadableError(Exception):
    """The library cannot decode an event."""


class _AnyCase(frozenset[str]):
    def __contains__(self, name: object) -> bool:
        return super().__contains__(str(name).lower())


def status(session: MySqlReader) -> tuple[Any, ...]:
    """The current file and offset, and the databases that are logged and ignored."""
    version = tuple(map(int, re.findall(r"\d+", session.scalar("SELECT version()"))[:2]))
    is_renamed = not session.is_mariadb and version >= (8, 2)
    return session.rows("SHOW BINARY LOG STATUS" if is_renamed else "SHOW MASTER STATUS")[0]


def end(session: MySqlReader) -> Coordinates:
    return Coordinates.at(*status(session)[:2])


def files(session: MySqlReader) -> list[Coordinates]:
    """The end of each binlog file that the server has."""
    return [Coordinates.at(*row[:2]) for row in session.rows("SHOW BINARY LOGS")]


def committed_position(session: MySqlReader) -> Coordinates:
    """A position before which every transaction is visible. MySQL logs a transaction just before it commits it."""
    position, deadline = end(session), time.monotonic() + _SETTLING_SECONDS

    def committing() -> set[str]:
        ((_, unnamed),) = session.rows("SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'")
        owned = re.findall(r"\d+#\d+", session.scalar("SELECT @@global.gtid_owned"))
        return {*owned, *(["anonymous"] if int(unnamed) else [])}

    waited_for = committing()
    while waited_for:
        if time.monotonic() > deadline:
            # The server starts a new file only when all transactions in the previous file have committed.
            return position._replace(offset=FIRST_OFFSET)
        waited_for &= committing()
    return position


def snapshot_position(session: MySqlReader) -> Coordinates:
    """MariaDB tells exactly where its consistent snapshot lies."""
    found = dict(session.rows("SHOW STATUS LIKE 'binlog_snapshot_%'"))
    return Coordinates.at(found["Binlog_snapshot_file"], found["Binlog_snapshot_position"])


def file_identity(session: MySqlReader, position: Coordinates) -> str:
    """The server id and time with which the file starts. Another server's file of the same name has others."""
    with closing(read(session, position._replace(offset=FIRST_OFFSET), position, (), ())) as found:
        first = next(found)[1]
    return f"{first.packet.server_id}@{first.timestamp}"


def still_has(session: MySqlReader, position: Coordinates, identity: str) -> bool:
    """Whether the server still has the log from that position on. `identity` is what `file_identity` gave."""
    is_there = any(one.file == position.file and one.offset >= position.offset for one in files(session))
    return is_there and file_identity(session, position) == identity


def read(
    session: MySqlReader, start: Coordinates, stop: Coordinates, tables: Collection[TableName], kinds: Iterable[type]
) -> Generator[tuple[Coordinates, Any], None, None]:
    """Yields statements, and these kinds of events about the tables, each with its end. It may pass `stop`."""
    session.note(f"read the binlog from {start.file}:{start.offset} to {stop.file}:{stop.offset}")
    has_started = False

    # This drops the library's `db` argument, which the driver warns about.
    def connect(db: str | None = None, **login: Any) -> Any:
        nonlocal has_started
        # The library would also reconnect for ever, without an error.
        if has_started and db is None:
            message = "MySQL's log stopped coming: the connection is lost or has stalled."
            raise AdapterError(message, ErrorCode.CONNECTION_FAILED)
        has_started |= db is None
        return pymysql.connect(**login)

    stream = BinLogStreamReader(
        session.stream_login(),
        # Two readers with one id would end each other.
        server_id=2**31 + secrets.randbelow(2**31),
        log_file=start.file,
        log_pos=start.offset,
        resume_stream=True,
        only_events=[*_ALWAYS, *kinds],
        filter_non_implemented_events=False,
        only_schemas=_AnyCase(schema for schema, _ in tables),
        only_tables=_AnyCase(table for _, table in tables),
        enable_logging=False,
        pymysql_wrapper=connect,
    )
    with translated(ErrorCode.DOWNLOAD_FAILED), closing(stream):
        while event := _next(stream):
            yield (position := Coordinates.at(stream.log_file, stream.log_pos)), event
            if position >= stop:
                return
        if Coordinates.at(stream.log_file, stream.log_pos) < stop:
            raise AdapterError("MySQL ended its log early.", ErrorCode.CONNECTION_FAILED)


def _next(stream: BinLogStreamReader) -> Any:
    try:
        return stream.fetchone()
    except (pymysql.Error, AdapterError):
        raise
    except Exception as error:
        raise UnreadableError(type(error).__name__) from None


def is_opaque(event: Any) -> bool:
    return isinstance(event, events.ExecuteLoadQueryEvent) or event.event_type in _OPAQUE


def named_by(event: Any, tables: Collection[TableName]) -> list[TableName]:
    """The tables whose rows or columns a logged statement may have changed."""
    if not isinstance(event, events.QueryEvent) or _CHANGES_NO_ROW.match(event.query):
        return []
    text, default = event.query.lower().replace("``", "`"), event.schema.decode(errors="replace").lower()

    def is_named(schema: str, table: str) -> bool:
        if not (schema + table).isascii() and _UNDECODED.search(text):
            return True
        name = rf'(?:([\w$]+|`[^`]+`|"[^"]+")\s*\.\s*)?[`"]?(?<![\w$]){re.escape(table)}(?![\w$])'
        return table in text and any(
            # What looks like a database's name may be the last word of a comment on the line before.
            (one[1] or default).strip('`"') == schema or ("\n" in one[0] and default == schema)
            for one in re.finditer(name, text)
        )

    return [name for name in tables if is_named(*name)]


def two_phase(event: Any) -> tuple[str, str] | None:
    """For an XA statement, its verb (END or COMMIT) and id. XA logs the rows before the transaction commits."""
    found = isinstance(event, events.QueryEvent) and re.match(r"XA (END|COMMIT) (\S+)", event.query)
    return (found[1], found[2]) if found else None
