"""Recognises rows that have come before."""

import hashlib
import sqlite3
from typing import Any

import orjson

from openetl_dagster.types.records import dumps


class DiskCounter:
    """Counts on disk how often each id has been seen."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, copies INTEGER) WITHOUT ROWID")

    def close(self) -> None:
        self._database.close()

    def count(self, id_: str) -> int:
        statement = "INSERT INTO seen VALUES (?, 1) ON CONFLICT DO UPDATE SET copies = copies + 1 RETURNING copies"
        return int(self._database.execute(statement, [id_]).fetchall()[0][0])


def digest(value: Any) -> str:
    """Equal for 1, 1.0 and "1", since a file's inferred types depend on its other rows. Digests are stored."""
    return hashlib.sha256(orjson.dumps(_plain(value), option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    if value is None or isinstance(value, str):
        return value
    text = dumps(value)
    return text.rstrip("0").rstrip(".") if "." in text and "e" not in text.lower() else text
