"""Places in the binlog, and its events."""

import logging
import re
import secrets
import time
from collections.abc import Collection, Generator
from contextlib import closing
from typing import Any, NamedTuple

import pymysql
from pymysqlreplication import BinLogStreamReader
from pymysqlreplication import event as events
from pymysqlreplication.row_event import PartialUpdateRowsEvent

from openetl_dagster.adapters.databases.mysql.errors import translated
from openetl_dagster.adapters.databases.mysql.reader import MySqlReader
from openetl_dagster.types.errors import AdapterError, ErrorCode

# A table's database and name, in lower case. Where case counts, a table of the same name only costs a look.
Name = tuple[str, str]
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

# It warns about metadata that we have no need of.
logging.getLogger("pymysqlreplication").addHandler(logging.NullHandler())


class Place(NamedTuple):
    """Orders as the log does."""

    number: int
    offset: int
    file: str

    @classmethod
    def at(cls, file: str, offset: int | str) -> "Place":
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


def end(session: MySqlReader) -> Place:
    return Place.at(*status(session)[:2])


def files(session: MySqlReader) -> list[Place]:
    """The end of each."""
    return [Place.at(*row[:2]) for row in session.rows("SHOW BINARY LOGS")]


def settled(session: MySqlReader) -> Place:
    """A place before which every transaction can be seen. MySQL logs a transaction a moment before it commits it."""
    place, deadline = end(session), time.monotonic() + _SETTLING_SECONDS

    def committing() -> set[str]:
        ((_, unnamed),) = session.rows("SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'")
        owned = re.findall(r"\d+#\d+", session.scalar("SELECT @@global.gtid_owned"))
        return {*owned, *(["anonymous"] if int(unnamed) else [])}

    waited_for = committing()
    while waited_for:
        if time.monotonic() > deadline:
            # The server starts a file only when all of the last one has committed.
            return place._replace(offset=FIRST_OFFSET)
        waited_for &= committing()
    return place


def snapshot_place(session: MySqlReader) -> Place:
    """MariaDB tells exactly where its consistent snapshot lies."""
    found = dict(session.rows("SHOW STATUS LIKE 'binlog_snapshot_%'"))
    return Place.at(found["Binlog_snapshot_file"], found["Binlog_snapshot_position"])


def origin(session: MySqlReader, place: Place) -> str:
    """Who started the file, and when. Another server's file of the same name differs in this."""
    with closing(read(session, place._replace(offset=FIRST_OFFSET), place, (), ())) as found:
        first = next(found)[1]
    return f"{first.packet.server_id}@{first.timestamp}"


def holds(session: MySqlReader, place: Place, started: str) -> bool:
    """Whether the server still has the log from that place on. `started` is what `origin` gave."""
    is_there = any(one.file == place.file and one.offset >= place.offset for one in files(session))
    return is_there and origin(session, place) == started


def read(
    session: MySqlReader, start: Place, stop: Place, tables: Collection[Name], kinds: Collection[type]
) -> Generator[tuple[Place, Any], None, None]:
    """Statements, and these kinds of events about the tables, each with the place after it. May go beyond `stop`."""
    session.note(f"read the binlog from {start.file}:{start.offset} to {stop.file}:{stop.offset}")
    has_started = False

    # The library would name a database in a way that the driver warns about.
    def connect(db: str | None = None, **login: Any) -> Any:
        nonlocal has_started
        # It would also connect again and again, for ever and in silence.
        if has_started and db is None:
            raise AdapterError(
                "MySQL's log stopped coming: the connection is lost or has stalled.", ErrorCode.CONNECTION_FAILED
            )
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
            yield (place := Place.at(stream.log_file, stream.log_pos)), event
            if place >= stop:
                return
        if Place.at(stream.log_file, stream.log_pos) < stop:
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


def named_by(event: Any, tables: Collection[Name]) -> list[Name]:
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
    """END or COMMIT, and the id, of a transaction whose rows are logged before it commits."""
    found = isinstance(event, events.QueryEvent) and re.match(r"XA (END|COMMIT) (\S+)", event.query)
    return (found[1], found[2]) if found else None
