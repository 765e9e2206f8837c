"""Fits a recorded position to a restored server.

A log position holds numbers that only the server can pick: its id, object ids and places in its log. These are
replaced by what the server itself says. All else stays as the release wrote it, and that includes every fingerprint.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path


def adopt_slot(workspace, server):
    """Makes the recorded slot again, and gives the position that all its tables then have, a little after its start."""
    ((slot,),) = server.sql("SELECT pubname FROM pg_publication")
    server.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [slot])
    server.sql("CHECKPOINT")
    ((identity, lsn),) = server.sql(
        "SELECT system_identifier || '/' || oid, (pg_current_wal_flush_lsn() - '0/0')::bigint "
        "FROM pg_control_system(), pg_database WHERE datname = current_database()"
    )
    published = "SELECT r.oid::text, c.oid, relfilenode FROM pg_publication_rel r JOIN pg_class c ON c.oid = prrelid"
    members, notes = iter(server.sql(f"{published} ORDER BY relname")), []
    for mark in _marks(workspace):
        member, table, storage = next(members)
        notes.append((mark["server"], identity, member, str(lsn), mark["member"]))
        mark |= {"server": identity, "member": member, "lsn": lsn, "witness": None}
        mark["storage"] = {table: str(storage)}
    with closing(sqlite3.connect(workspace / ".openetl/store.db")) as store, store:
        # The mark keeps a new member's id from being taken for an old one.
        store.execute("UPDATE entries SET key = 'old ' || key")
        update = "UPDATE entries SET space = replace(space, ?, ?), key = ?, value = ? WHERE key = 'old ' || ?"
        assert store.executemany(update, notes).rowcount == len(notes)
    return lsn


def adopt_pages(workspace, server, table):
    """A staged range of pages is stamped with the oldest open transaction, and a digest of the table's object ids."""
    ((stamp,),) = server.sql(
        "SELECT txid_current() || ' ' || md5(current_database() || oid || ':' || relfilenode) "
        f"FROM pg_class WHERE oid = '{table}'::regclass"
    )
    for checkpoint in _documents(workspace, "_openetl_checkpoints", "checkpoint"):
        for part in checkpoint["parts"].values():
            part["stamp"] = stamp


def adopt_binlog(workspace, server):
    ((name, offset, *_),) = server.sql("SHOW MASTER STATUS")
    ((base, server_id),) = server.sql("SELECT @@log_bin_basename, @@server_id")
    with Path(base).with_name(name).open("rb") as binlog:
        started = int.from_bytes(binlog.read(8)[4:], "little")
    for mark in _marks(workspace):
        mark |= {"file": name, "offset": offset, "origin": f"{server_id}@{started}"}


def adopt_change_stream(workspace, server):
    hello = server.database.command("hello")
    time = hello["operationTime"]
    for mark in _marks(workspace):
        mark |= {"time": time.time << 32 | time.inc, "process": str(hello["topologyVersion"]["processId"])}
        mark["incarnation"] = server.ids()["orders"]


def _marks(workspace):
    for state in _documents(workspace, "_openetl_state", "state"):
        position = (state["progress"] or {}).get("position")
        if isinstance(position, dict) and position.get("method") == "log":
            keys = set(position["mark"])
            yield position["mark"]
            assert set(position["mark"]) == keys, "only values are replaced"


def _documents(workspace, table, column):
    """Gives each JSON document in the SQLite target, in the order of their tables, and saves what was changed in it."""
    with closing(sqlite3.connect(workspace / "warehouse.db")) as database, database:
        for (text,) in database.execute(f"SELECT {column} FROM {table} ORDER BY table_name").fetchall():
            yield (document := json.loads(text))
            database.execute(f"UPDATE {table} SET {column} = ? WHERE {column} = ?", [json.dumps(document), text])
