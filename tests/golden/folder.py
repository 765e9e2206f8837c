"""A project's folder as plain data, with its SQLite and DuckDB files as SQL."""

import os
import shlex
import sqlite3
from contextlib import closing

import duckdb

from tests.golden.servers import as_text
from tests.support.connectors import SCRIPTED

# File positions hold the time of change, so every file has this one, when it is recorded and when it is restored.
MODIFIED_NS = 1_767_225_600_123_456_000
_NOT_STATE = (
    *("vault.json", "connector", "script.json", "calls.jsonl", ".gitignore", "__pycache__/*"),
    *("*.lock", "lock", "locks/*", "pace.db", "*-wal", "*-shm", "*.wal"),
)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    os.utime(path, ns=(MODIFIED_NS, MODIFIED_NS))


def add_connector(folder):
    """A connector's state is filed under its command, so that is `./connector` on every machine."""
    write(folder / "connector", f'#!/bin/sh\nexec {shlex.join(SCRIPTED)} "$@"\n')
    (folder / "connector").chmod(0o755)


def sqlite(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def dump(folder):
    found = {"files": {}, "sqlite": {}, "duckdb": {}}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not any(map(path.match, _NOT_STATE)):
            name, content = path.relative_to(folder).as_posix(), path.read_bytes()
            if content.startswith(b"SQLite format 3"):
                found["sqlite"][name] = _sqlite_script(path)
            elif content[8:12] == b"DUCK":
                found["duckdb"][name] = _duckdb_script(path)
            else:
                found["files"][name] = as_text(content)
    return found


def restore(folder, found):
    for name, content in found["files"].items():
        write(folder / name, content)
    for name, script in found["sqlite"].items():
        sqlite(folder / name, script)
    for name, script in found["duckdb"].items():
        with duckdb.connect(folder / name) as database:
            database.execute(script)


def _sqlite_script(path):
    with closing(sqlite3.connect(path)) as database:
        settings = [
            f"PRAGMA {name} = {database.execute(f'PRAGMA {name}').fetchone()[0]};"
            for name in ("journal_mode", "user_version")
        ]
        return "\n".join([*settings, *database.iterdump()])


def _duckdb_script(path):
    with duckdb.connect(path) as database:

        def rows(query):
            return database.execute(query).fetchall()

        database.execute("SET TimeZone = 'UTC'")
        statements = []
        for table, definition in rows("SELECT table_name, sql FROM duckdb_tables() ORDER BY 1"):
            values = rows(f'SELECT COLUMNS(*)::VARCHAR FROM "{table}"')
            statements += [definition.rstrip(";")]
            statements += [f'INSERT INTO "{table}" VALUES ({", ".join(map(_literal, row))})' for row in values]
        statements += [definition.rstrip(";") for (definition,) in rows("SELECT sql FROM duckdb_indexes()")]
        comments = rows(
            "SELECT 'TABLE ' || table_name, comment FROM duckdb_tables() UNION ALL "
            "SELECT 'COLUMN ' || table_name || '.\"' || column_name || '\"', comment FROM duckdb_columns() ORDER BY 1"
        )
        return ";\n".join(statements + [f"COMMENT ON {place} IS {_literal(text)}" for place, text in comments if text])


def _literal(text):
    return "NULL" if text is None else "'" + text.replace("'", "''") + "'"
