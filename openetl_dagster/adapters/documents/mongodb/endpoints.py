"""MongoDB as a source and as a target."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import bson

from openetl_dagster.adapters.documents.mongodb import MongoConfig
from openetl_dagster.adapters.documents.mongodb.log import MongoLog
from openetl_dagster.adapters.documents.mongodb.store import MongoStore
from openetl_dagster.adapters.documents.mongodb.streams import WatchedStore
from openetl_dagster.adapters.documents.source import DocumentSource
from openetl_dagster.adapters.documents.store import Pages, Scan
from openetl_dagster.adapters.documents.target import DocumentTarget
from openetl_dagster.core.log import LogSource
from openetl_dagster.core.query import Query, RawRows


class MongoSource(DocumentSource[MongoConfig], LogSource[MongoConfig]):
    store: WatchedStore
    log: MongoLog | None = None

    def connect(self) -> WatchedStore:
        return WatchedStore(self.connection, follows=self.reads_log)

    def open_log(self, table: str) -> MongoLog:
        return MongoLog(self, table)

    def pages(self, scan: Scan) -> Pages:
        if self.log:
            yield from self.log.pages()
            return
        with closing(super().pages(scan)) as pages:
            if (first := next(pages, None)) is None:
                # A collection that was dropped since its survey reads as an empty one.
                return self.find(scan.table)
            yield first
            yield from pages

    def estimate_rows(self, query: Query) -> int | None:
        return self.log.count if self.log else super().estimate_rows(query)

    def probe(self, table: str) -> str:
        return self.open_log(table).probe() if self.reads_log else super().probe(table)

    def is_current(self) -> bool:
        return self.store.reads_primary

    def read_raw(self, query: Query) -> RawRows | None:
        """Whole documents, which keep what columns cannot: each number's type, and absent apart from null."""
        if query.sort or query.limit is not None or not query.fields:
            return None
        wanted = set(query.fields)
        everything = wanted == set(self.describe(query.table).schema.names) and "_id" in wanted

        def blocks() -> Iterator[tuple[bytes, int]]:
            with closing(self.matches(replace(query, fields=query.fields[:1]), also=query.fields)) as pages:
                for page, _ in pages:
                    kept = page if everything else [{k: v for k, v in one.items() if k in wanted} for one in page]
                    yield bson.encode({"page": kept}), len(page)

        return RawRows(self.store.codec.dialect, blocks)


class MongoTarget(DocumentTarget[MongoConfig]):
    def connect(self) -> MongoStore:
        return MongoStore(self.connection)

    def reader(self) -> MongoSource:
        return MongoSource(self.connection)
