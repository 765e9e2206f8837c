"""Reading from any document store. Columns come from a census of the documents, never from a sample."""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.adapters.documents.codec import Document
from openetl_dagster.adapters.documents.inference import ID, Census, FieldStats, field_of, united
from openetl_dagster.adapters.documents.metadata import TableMetadata
from openetl_dagster.adapters.documents.scratch import scratch, token
from openetl_dagster.adapters.documents.store import PAGE_BYTES, PAGE_ROWS, Column, Pages, Scan, Store
from openetl_dagster.adapters.strategies.tables import TableExtract, TableSource
from openetl_dagster.adapters.strategies.watermark import Increment, is_finite
from openetl_dagster.config.filters import Condition, SortKey, all_of, conditions
from openetl_dagster.config.problems import suggest
from openetl_dagster.core.adapter import ConfigT, Connection
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Extract, ReadRequest, TableSchema
from openetl_dagster.sql.duckdb.filtering import limited, row_mask, sorted_rows
from openetl_dagster.types.bad_rows import bisect
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.columns import family, is_number_text, native_of, select_fields
from openetl_dagster.types.errors import AdapterError, BadValueError, ErrorCode
from openetl_dagster.types.text import to_text

# Enough to hold the highest value, where a store sorts times only by the millisecond.
_TOP = 100


class DocumentSource(TableSource[ConfigT]):
    pushdown = True

    def __init__(self, connection: Connection[ConfigT]) -> None:
        super().__init__(connection)
        self._opened = super().clock()
        self.store = self.connect()
        self.resources.callback(self.store.close)
        self._censuses: dict[str, Census] = {}
        self._described: dict[str, tuple[dict[str, Column], tuple[str, ...]]] = {}

    @abstractmethod
    def connect(self) -> Store: ...

    def tables(self) -> list[str]:
        return self.store.tables()

    def find(self, table: str) -> None:
        if self.store.table_id(table) is None:
            message = f'There is no {self.store.noun} "{table}". {suggest(table, self.tables())}'
            raise AdapterError(message, ErrorCode.NOT_FOUND, context={"table": table})

    def require(self, tables: Sequence[str]) -> None:
        for table in tables:
            self.find(table)

    def reads(self, table: str, address: str) -> bool:
        return self.store.address(table) == address

    def increment(self, request: ReadRequest) -> Increment:
        """The columns are inferred from the stored statistics and the new documents, so no other document is read."""
        table, stats, self._opened = request.table, request.progress.position if request.cdc else None, super().clock()
        self.recall(table, stats)
        increment, before = super().increment(request), self.table_schema(table).columns
        if stats is not None and before.names:
            within = request.reach(before, increment.where)
            self.add_census(table, self.store.census(Scan(table, self._description(table)[0], within)))
            if not request.window and (names := retyped(before, self.table_schema(table).columns)):
                self.connection.observer.info(f'"{names[0]}" has a new type, so all rows are read again.')
                return self.increment(replace(request, progress=request.progress.restarted()))
        if request.window or increment.progress is None:
            return increment
        return replace(increment, progress=increment.progress.model_copy(update={"position": self.field_stats(table)}))

    def snapshot(self, queries: Sequence[Query]) -> list[Extract]:
        return [DocumentExtract(self, query.table) for query in queries]

    def end_read(self) -> None:
        self.store.end_read()

    def probe(self, table: str) -> str:
        self.find(table)
        return self.store.activity(table)

    def definition(self, table: str) -> dict[str, str]:
        return {"": mark} if (mark := self.store.definition(table)) else {}

    def clock(self) -> datetime:
        # A census may have kept documents from before the engine asks.
        return self._opened

    def table_schema(self, table: str) -> TableSchema:
        columns, key = self._description(table)
        return TableSchema(pa.schema(column.field for column in columns.values()), key)

    def recall(self, table: str, stats: Any) -> None:
        self._described.pop(table, None)
        self._censuses.pop(table, None)
        if stats:
            self._censuses[table] = {name: FieldStats.model_validate(tally) for name, tally in stats}

    def add_census(self, table: str, found: Census) -> None:
        self._censuses[table] = united(self._censuses.get(table, {}), found)
        self._described.pop(table, None)

    def field_stats(self, table: str) -> Any:
        self._description(table)
        return [
            [name, {**tally.model_dump(), "kinds": sorted(tally.kinds)}]
            for name, tally in self._censuses[table].items()
        ]

    def maximum(self, query: Query) -> str | None:
        column = self._description(query.table)[0][query.fields[0]]
        field = column.field
        ordered = self.store.can_order(query.table, column, exactly=False)
        order = SortKey(field=field.name, type="desc") if ordered else None
        highest: list[Any] = []
        query = replace(query.where(is_finite(field)), limit=_TOP if ordered else None)
        with closing(self.matches(query, order, top=query.limit)) as pages:
            for _, batch in pages:
                values = batch.column(field.name)
                if is_number_text(field):
                    values = values.cast(pa.decimal256(76, 0))
                highest = [pc.max(pa.array([*highest, pc.max(values)], values.type))]
                if ordered:
                    break
        return str(to_text(pa.array(highest))[0].as_py()) if highest else None

    def read(self, query: Query) -> Batches:
        columns = self._description(query.table)[0]
        needed = tuple(dict.fromkeys((*query.fields, *(key.field for key in query.sort))))
        plain = replace(query, fields=needed)
        if len(query.sort) == 1 and self.store.can_order(query.table, columns[query.sort[0].field], exactly=True):
            return limited(_joined(self._in_order(plain), query), query)
        if not query.sort:
            return limited(_joined((batch for _, batch in self.matches(plain)), query), query)
        batches = _joined((batch for _, batch in self.matches(plain)), replace(query, limit=None))
        return limited(
            sorted_rows(batches, query, select_fields(self.table_schema(query.table).columns, needed)), query
        )

    def matches(
        self, query: Query, order: SortKey | None = None, *, also: Sequence[str] = (), top: int | None = None
    ) -> Generator[tuple[list[Document], pa.RecordBatch], None, None]:
        """The documents that pass the filter, each once, with the query's fields as columns.

        The documents hold the fields in `also` too.
        """
        columns, whole = self._description(query.table)[0], self.table_schema(query.table).columns
        if not columns:
            return
        tested = [one.field for one in conditions(query.filter)]
        schema = select_fields(whole, dict.fromkeys((*query.fields, *tested)))
        mask = row_mask(query.filter, schema) if query.filter else None
        fetched = list(dict.fromkeys((*schema.names, *also)))
        fields = None if len(fetched) == len(whole) else fetched
        size = min(PAGE_ROWS, max(query.limit or PAGE_ROWS, 100))
        scan = Scan(query.table, columns, query.filter, fields, order, size, top)
        with closing(self.pages(scan)) as pages:
            for page in self._once(pages, query.table):
                if fields is None and (unknown := set().union(*page) - {ID, *self._censuses[query.table], *columns}):
                    raise _changed(query.table, min(unknown))
                for documents, batch in self._decoded(page, scan, schema):
                    if mask:
                        passed = mask(batch)
                        documents = [one for one, passes in zip(documents, passed.to_pylist(), strict=True) if passes]
                        batch = batch.filter(passed)
                    if documents:
                        yield documents, batch.select(list(query.fields))

    def pages(self, scan: Scan) -> Pages:
        return self.store.scan(scan)

    def _in_order(self, query: Query) -> Batches:
        """In two scans, since nulls come last."""
        key = query.sort[0]
        for operator, order in (("IS NOT NULL", key), ("IS NULL", None)):
            part = Condition.model_validate({"field": key.field, "operator": operator})
            with closing(self.matches(replace(query, filter=all_of(query.filter, part)), order)) as pages:
                yield from (batch for _, batch in pages)

    def _once(self, pages: Iterator[list[Document]], table: str) -> Iterator[list[Document]]:
        if not self._description(table)[1]:
            yield from pages
            return
        with closing(scratch("CREATE TABLE seen (id TEXT PRIMARY KEY) WITHOUT ROWID")) as seen:
            add, codec = "INSERT OR IGNORE INTO seen VALUES (?)", self.store.codec
            for page in pages:
                fresh = [one for one in page if seen.execute(add, (token(codec, one, [ID]),)).rowcount]
                if len(fresh) < len(page) and self.store.has_snapshots:
                    message = f'Two documents of "{table}" have the same {ID}. Read each {self.store.noun} by its name.'
                    raise AdapterError(message, ErrorCode.DOWNLOAD_FAILED)
                yield fresh

    def _decoded(
        self, page: list[Document], scan: Scan, schema: pa.Schema
    ) -> Iterator[tuple[list[Document], pa.RecordBatch]]:
        codec, reject = self.store.codec, self.request_for(scan.table).on_bad_row

        def decode(start: int, size: int) -> pa.RecordBatch:
            documents = page[start : start + size]
            for field in schema:
                name = field.name
                is_free = family(field.type) == "json"
                if not is_free and not codec.fits([one.get(name) for one in documents], scan.columns[name].kinds):
                    raise _changed(scan.table, name)
            try:
                return codec.batch(documents, schema)
            except BadValueError as error:
                # The census chose this type, so the value is newer than the census.
                if native_of(schema.field(error.column), codec.dialect):
                    raise _changed(scan.table, error.column) from None
                raise

        for start, result in bisect(len(page), decode) if reject else [(0, decode(0, len(page)))]:
            if not isinstance(result, AdapterError):
                yield page[start : start + result.num_rows], result
            elif reject:
                reject(result)

    def _description(self, table: str) -> tuple[dict[str, Column], tuple[str, ...]]:
        if table not in self._censuses:
            self.find(table)
            self._censuses[table] = self.store.census(Scan(table, {}))
        if table not in self._described:
            self._described[table] = _columns(self.store, table, self._censuses[table])
        return self._described[table]


DocumentSourceT = TypeVar("DocumentSourceT", bound=DocumentSource[Any])


class DocumentExtract(TableExtract[DocumentSourceT]):
    def estimate_rows(self, query: Query) -> int | None:
        return (
            None if query.filter else min(filter(None, (self.source.store.count(self.table), query.limit)), default=0)
        )


def retyped(old: pa.Schema, new: pa.Schema) -> list[str]:
    """The columns whose earlier values would now be spelled in another way."""
    kinds = {field.name: {family(field.type), family(new.field(field.name).type)} for field in old}
    return [name for name, both in kinds.items() if len(both - {"null"}) > 1]


def _columns(store: Store, table: str, census: Census) -> tuple[dict[str, Column], tuple[str, ...]]:
    """A table that a pipeline made has the columns and key that were written, as far as its documents still do."""
    metadata, codec = TableMetadata.of(store, table), store.codec
    written = {field.name: field for field in metadata.written or ()}
    columns = {}
    for name in dict.fromkeys([*written, *census]):
        tally, field = census.get(name, FieldStats()), written.get(name)
        if field is None or codec.describes_itself(field):
            still_true = field is not None and not tally.kinds
        else:
            as_written = codec.kinds(field, as_text=name in metadata.as_text)
            still_true = family(field.type) == "json" or tally.kinds <= as_written
        columns[name] = Column(field if still_true else field_of(name, tally, codec.dialect), tally.kinds)
    if written and ID not in written and not any(census.get(key, FieldStats()).gaps for key in metadata.keys):
        columns.pop(ID, None)
        return columns, metadata.keys
    return columns, (ID,) if ID in columns and not census.get(ID, FieldStats()).gaps else ()


def _joined(batches: Batches, query: Query) -> Batches:
    """Pages are smaller than the batches that targets like."""
    pending: list[pa.RecordBatch] = []
    rows = size = 0
    with closing(batches):
        for batch in batches:
            pending.append(batch)
            rows, size = rows + batch.num_rows, size + batch.nbytes
            if rows >= min(query.batch_size, query.limit or query.batch_size) or size >= PAGE_BYTES:
                yield from _cut(pending, query.batch_size)
                pending, rows, size = [], 0, 0
    yield from _cut(pending, query.batch_size)


def _cut(batches: Sequence[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    if batches:
        joined = pa.concat_batches(batches)
        yield from map(partial(joined.slice, length=rows), range(0, joined.num_rows, rows))


def _changed(table: str, name: str) -> AdapterError:
    return AdapterError(
        f'Field "{name}" of "{table}" is new, or has a new type, since its documents were surveyed. '
        "Run again. If a document changed without its tracking column, add --full-refresh.",
        ErrorCode.DOWNLOAD_FAILED,
        retryable=True,
    )
