"""Holds documents on disk while a read or a merge works on them."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from openetl_dagster.adapters.documents.codec import Codec, Document
from openetl_dagster.adapters.documents.store import PAGE_BYTES, PAGE_ROWS, Pages
from openetl_dagster.runtime.disk import buffer


class ScratchDatabase(sqlite3.Connection):
    """A SQLite database with no name. It spills to the temporary folder, and is gone even after a kill."""

    def __init__(self, codec: Codec, definitions: str) -> None:
        super().__init__("", check_same_thread=False)
        self.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -32768; {definitions}")
        self._codec = codec

    def document(self, select: str, *values: Any) -> Document:
        return self._codec.load(self.execute(select, values).fetchone()[0])

    def pages(self, select: str) -> Pages:
        for chunk in chunks(self.execute(select)):
            yield [self._codec.load(data) for (data,) in chunk]


def chunks(rows: Iterable[Any]) -> Iterator[list[Any]]:
    """Groups rows into lists of a page's size. Each row starts with a document's bytes."""
    return buffer.chunks(rows, lambda row: len(row[0]), PAGE_ROWS, PAGE_BYTES)
