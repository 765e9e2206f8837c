"""Where each followed table last appears in the binlog.

The project's store keeps this, and each look reads only what is new. So a quiet table, or a sensor, need not go
through what another has gone through already.
"""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from pymysqlreplication.row_event import TableMapEvent

from openetl_dagster.adapters.databases.mysql.log import binlog
from openetl_dagster.adapters.databases.mysql.log.binlog import Name, Place
from openetl_dagster.adapters.databases.mysql.reader import MySqlReader
from openetl_dagster.core.state import Stored
from openetl_dagster.runtime.store import open_store

_SPACE = "binlog"


class LogScan(Stored):
    reached: Place
    origin: str
    latest: list[tuple[Name, Place]]


def last_change(session: MySqlReader, directory: Path, tables: Collection[Name], end: Place) -> Place:
    """None of the tables has an entry between this and `end`."""
    server = session.address("")
    with closing(open_store(directory)) as store, store.lock(f"{_SPACE} {server}"):
        text = store.get(_SPACE, [server]).get(server)
        survey = LogScan.parse(text, "The note about the binlog") if text else None
        if survey and not binlog.holds(session, survey.reached, survey.origin):
            survey = None
        latest = dict(survey.latest) if survey else {}
        if survey and survey.reached < end:
            _extend(session, latest, survey.reached, end)
        reached = max(survey.reached, end) if survey else end
        latest = dict.fromkeys(tables, reached) | latest
        origin = survey.origin if survey and survey.reached.file == reached.file else binlog.origin(session, reached)
        store.put(_SPACE, {server: LogScan(reached=reached, origin=origin, latest=[*latest.items()]).model_dump_json()})
    return max(latest[name] for name in tables)


def _extend(session: MySqlReader, latest: dict[Name, Place], start: Place, end: Place) -> None:
    try:
        for place, event in binlog.read(session, start, end, latest, [TableMapEvent]):
            names: Collection[Name] = binlog.named_by(event, latest)
            if isinstance(event, TableMapEvent):
                names = latest.keys() & {(event.schema.lower(), event.table.lower())}
            elif binlog.is_opaque(event) or binlog.two_phase(event):
                names = list(latest)
            latest.update(dict.fromkeys(names, place))
    except binlog.UnreadableError:
        latest.update(dict.fromkeys(latest, end))
