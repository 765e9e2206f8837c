"""Finds where each followed table last appears in the binlog.

The project's store keeps the result, and each scan reads only what is new. So a quiet table or a sensor need not read
the part of the log that another table has read already.
"""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from pymysqlreplication.row_event import TableMapEvent

from openetl_dagster.adapters.databases.mysql.log import binlog
from openetl_dagster.adapters.databases.mysql.log.binlog import Coordinates, TableName
from openetl_dagster.adapters.databases.mysql.reader import MySqlReader
from openetl_dagster.core.state import Stored
from openetl_dagster.runtime.store import open_store

_SPACE = "binlog"


class BinlogScan(Stored):
    reached: Coordinates
    origin: str
    latest: list[tuple[TableName, Coordinates]]


def last_change(session: MySqlReader, directory: Path, tables: Collection[TableName], end: Coordinates) -> Coordinates:
    """A position after which none of the tables has an entry, up to `end`."""
    server = session.address("")
    with closing(open_store(directory)) as store, store.lock(f"{_SPACE} {server}"):
        text = store.get(_SPACE, [server]).get(server)
        scan = BinlogScan.parse(text, "The note about the binlog") if text else None
        if scan and not binlog.still_has(session, scan.reached, scan.origin):
            scan = None
        latest = dict(scan.latest) if scan else {}
        if scan and scan.reached < end:
            _extend(session, latest, scan.reached, end)
        reached = max(scan.reached, end) if scan else end
        latest = dict.fromkeys(tables, reached) | latest
        is_same_file = scan and scan.reached.file == reached.file
        origin = scan.origin if scan and is_same_file else binlog.file_identity(session, reached)
        scan = BinlogScan(reached=reached, origin=origin, latest=[*latest.items()])
        store.put(_SPACE, {server: scan.model_dump_json()})
    return max(latest[name] for name in tables)


def _extend(session: MySqlReader, latest: dict[TableName, Coordinates], start: Coordinates, end: Coordinates) -> None:
    try:
        for position, event in binlog.read(session, start, end, latest, [TableMapEvent]):
            names: Collection[TableName] = binlog.named_by(event, latest)
            if isinstance(event, TableMapEvent):
                names = latest.keys() & {(event.schema.lower(), event.table.lower())}
            elif binlog.is_opaque(event) or binlog.two_phase(event):
                names = list(latest)
            latest.update(dict.fromkeys(names, position))
    except binlog.UnreadableError:
        latest.update(dict.fromkeys(latest, end))
