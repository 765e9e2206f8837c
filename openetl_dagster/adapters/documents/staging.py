"""A load into a store without transactions. Rows wait on this machine's disk until all have come.

A new or replaced table is then built out of sight and swapped in with its state. A merge is planned whole, tried on a
draft, and only then applied; its state is saved last.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

import pyarrow as pa

from openetl_dagster.adapters.documents.census import ID, field_of
from openetl_dagster.adapters.documents.codec import Document
from openetl_dagster.adapters.documents.lease import Lease
from openetl_dagster.adapters.documents.merge import Merge
from openetl_dagster.adapters.documents.metadata import TableMetadata
from openetl_dagster.adapters.documents.scratch import scratch
from openetl_dagster.adapters.documents.store import PAGE_ROWS, Action, Column, Design, Scan, Store
from openetl_dagster.core.query import RawRows
from openetl_dagster.core.staging.evolution import frozen_error, plan_columns
from openetl_dagster.core.state import TableState
from openetl_dagster.core.target import Load, Outcome, Stage
from openetl_dagster.runtime.disk.spool import Spool
from openetl_dagster.types.bad_rows import sift
from openetl_dagster.types.casting import cast_batch
from openetl_dagster.types.columns import family, select_fields, type_name
from openetl_dagster.types.errors import AdapterError, BadValueError, ErrorCode, invalid_config


class DocumentStage(Stage):
    keeps_old_rows = True

    def __init__(self, store: Store, load: Load, lease: Lease) -> None:
        self._store, self._codec, self._lease, self._incoming = store, store.codec, lease, load
        self.incarnation, self._book = store.incarnation(load.table), TableMetadata.of(store, load.table)
        self._anew = self.incarnation is None or (load.clears and load.scope is None)
        self._earlier = self._book.written if load.owned else None
        self._plan_columns(load)
        if load.history and ID in self._load.schema.names:
            raise invalid_config(f"Only one document can have an {ID}, so for a history, rename {ID} with a step.")
        self._design = Design(self._schema, self._load.table_key, self._earlier)
        store.check(load.table, self._design, merges=not self._anew)
        self._as_text = set() if self._anew else set(self._book.as_text)
        self._resources = ExitStack()
        self._rows, self._departed, self._survivors = (self._resources.enter_context(closing(Spool())) for _ in "123")
        self._raw = self._resources.enter_context(closing(scratch("CREATE TABLE raw (block BLOB)")))
        self._loaded = self._deleted = 0

    def close(self) -> None:
        self._resources.close()

    def write(self, batches: Iterable[pa.RecordBatch]) -> None:
        for batch in batches:
            for part in sift(batch, partial(cast_batch, schema=self._load.schema), self._incoming.refuse):
                self._rows.add(part)
                if self._load.owned:
                    columns = zip(part.schema.names, part.columns, strict=True)
                    self._as_text |= {name for name, array in columns if self._codec.needs_text(array)}

    def write_raw(self, rows: RawRows) -> bool:
        same = self._load.schema.names == self._incoming.schema.names
        if rows.format != self._codec.dialect or not same or self._as_text:
            return False
        if not all(self._codec.describes_itself(field) or family(field.type) == "null" for field in self._load.schema):
            return False
        self._raw.executemany("INSERT INTO raw VALUES (?)", ((block,) for block, _ in rows.blocks()))
        return True

    def write_departed(self, keys: Iterable[pa.RecordBatch]) -> None:
        for batch in keys:
            self._departed.add(cast_batch(batch, select_fields(self._load.schema, self._load.departure_columns)))

    def write_survivors(self, keys: Iterable[pa.RecordBatch]) -> None:
        for batch in keys:
            self._survivors.add(cast_batch(batch, select_fields(self._load.schema, self._load.keys)))

    def publish(self, state: TableState) -> Outcome:
        store, load = self._store, self._load
        for name in sorted(self._as_text - self._book.as_text):
            self.changes.append(f'column "{name}" is stored as text, since the store\'s own dates would change a value')
            if load.frozen and self._earlier:
                raise frozen_error(self.changes)
        self._lease.confirm()
        store.drop_drafts(load.table)
        self._resources.callback(self._tidy)
        merge = self._resources.enter_context(closing(Merge(store, load, self._refuse)))
        if self._anew:
            self._replace(merge, state)
        else:
            self._merge(merge, state)
        return Outcome(self._loaded, self._deleted, store.count(load.table), self._schema, tuple(self.changes))

    def _plan_columns(self, load: Load) -> None:
        codec = self._codec
        # A column that has held only NULL takes whatever type comes.
        untyped = {field.name for field in self._earlier or () if family(field.type) == "null"}
        held = {field.name: field for field in self._earlier or ()}
        held |= {field.name: codec.stored(field) for field in load.schema if field.name in untyped}
        if not load.owned and not self._anew:
            held = {field.name: codec.stored(field) for field in load.schema} | self._usual_columns(load)
        existing = pa.schema(held.values()) if held else None
        plan = plan_columns(load, existing, codec.stored)
        fields = [
            new
            if self._anew or (codec.describes_itself(new) and codec.describes_itself(held.get(new.name, new)))
            else planned
            for new, planned in zip(map(codec.stored, load.schema), plan.fields, strict=True)
        ]
        # A column whose values each keep their own type does not widen.
        held |= {field.name: field for field in fields if field.name in held and codec.describes_itself(field)}
        self.changes = list(plan_columns(load, existing and pa.schema(held.values()), codec.stored).changes)
        self._load = load.renamed(pa.schema(fields))
        kept = {} if self._anew else {field.name: field for field in self._earlier or ()}
        self._schema = pa.schema((kept | {field.name: field for field in fields}).values())

    def _usual_columns(self, load: Load) -> dict[str, pa.Field]:
        """Of a table that is not ours. A key must be of the type that it has there, or it would match nothing."""
        census = self._store.census(Scan(load.table, {}, page_rows=100, top=100))
        keys = [field_of(key, census[key], self._codec.dialect) for key in load.keys if key in census]
        keys = [self._codec.stored(key) for key in keys if len(census[key.name].kinds - {"int"}) <= 1]
        fields = [
            *(self._book.written or ()),
            *(key for key in keys if family(key.type) in ("integer", "text", "uuid")),
        ]
        return {field.name: field for field in fields if family(field.type) != "null"}

    def _replace(self, merge: Merge, state: TableState) -> None:
        store, load = self._store, self._load
        pages = self._documents()
        if load.mode == "upsert" and not load.unique:
            self._fill(merge)
            pages = merge.staged()
        draft, keys = store.draft(load.table, self._design), self._design.keys
        for documents in pages:
            for document in documents:
                if ID not in document and (new_id := store.new_id(document, keys)) is not None:
                    document[ID] = new_id
            self._loaded += len(documents) - len(self._apply(draft, [Action("create", one) for one in documents]))
        self._swap(draft, self._closed(self._with_columns(keys), state))

    def _merge(self, merge: Merge, state: TableState) -> None:
        store, load = self._store, self._load
        self._fill(merge)
        self._convert_old_rows()
        store.show(load.table)
        if self._book.may_overlap and load.history:
            for actions in merge.overlaps():
                self._apply(load.table, actions)
            store.show(load.table)
        columns = {f.name: Column(f, self._codec.kinds(f, as_text=f.name in self._as_text)) for f in load.schema}
        previous = self._book.table_states().get(load.pipeline)
        ending = self._codec.documents(load.ending(), self._as_text)[0] if load.end_column else {}
        merge.plan(columns, f"{load.pipeline}/{previous and previous.load_id}", ending)
        self._rehearse(merge)
        # New columns are declared first, since a reader or the next run may meet them after a kill.
        book = self._with_columns(self._book.keys if self._design.keys == self._book.keys else ())
        if load.history and next(merge.endings(), None):
            book = book.model_copy(update={"may_overlap": True})
        self._lease.confirm()
        if book != self._book:
            book.save(store, load.table)
        store.extend(load.table, self._design)
        for actions in merge.deletes():
            self._deleted += len(actions) - len(self._apply(load.table, actions))
        for actions in merge.writes():
            refused = self._apply(load.table, actions)
            self._loaded += len(actions) - len(refused)
            for document in refused if load.history else ():
                merge.spare_earlier(document)
        # Last, so that a kill leaves two versions open, which the next run mends, and not a gap between them.
        for actions in merge.endings():
            self._apply(load.table, actions)
        self._deleted += merge.ended
        store.show(load.table)
        book = self._closed(book, state)
        self._lease.confirm()
        book.save(store, load.table)
        self._book.forget(store, book)

    def _rehearse(self, merge: Merge) -> None:
        if next(merge.writes(), None) is None or not (trial := self._store.trial(self._load.table, self._design)):
            return
        draft, has_rows = trial
        for actions in merge.deletes() if has_rows else ():
            self._apply(draft, actions)
        for actions in merge.writes():
            for document in self._apply(
                draft, actions if has_rows else [Action("create", a.document) for a in actions]
            ):
                merge.withdraw(document)

    def _convert_old_rows(self) -> None:
        """Where a column has widened into another kind of value, the table is built again with the same rows."""
        store, codec, table = self._store, self._codec, self._load.table
        changed = pa.schema(
            old
            for old in self._earlier or ()
            if family(old.type) != "null"
            and not (codec.describes_itself(old) and codec.describes_itself(self._schema.field(old.name)))
            and (
                self._is_respelled(old, self._schema.field(old.name)) or old.name in self._as_text - self._book.as_text
            )
        )
        if not changed.names:
            return
        draft = store.draft(table, Design(self._schema, self._book.keys, self._earlier))
        with closing(store.scan(Scan(table, {}))) as pages:
            for page in pages:
                wider = cast_batch(codec.batch(page, changed), select_fields(self._schema, changed.names))
                pairs = zip(page, codec.documents(wider, self._as_text), strict=True)
                actions = [Action("create", old | {k: v for k, v in new.items() if k in old}) for old, new in pairs]
                for reason in store.apply(draft, actions).values():
                    message = f'Column "{changed.names[0]}" cannot widen to {type_name(wider.schema[0])}: {reason}.'
                    raise AdapterError(message, ErrorCode.UPLOAD_FAILED)
        self._swap(draft, self._with_columns(self._book.keys))

    def _is_respelled(self, old: pa.Field, new: pa.Field) -> bool:
        # More digits change the text by which rows are told apart.
        is_compared = old.name in (*self._load.keys, *self._load.identity) and family(old.type) != "integer"
        return _form(old) != _form(new) or (is_compared and old.type != new.type)

    def _swap(self, draft: str, book: TableMetadata) -> None:
        store, table = self._store, self._load.table
        book.save(store, draft)
        store.show(draft)
        self._lease.confirm()
        store.swap(draft, table)
        self._book.forget(store, book, self.incarnation)
        self.incarnation, self._book = store.incarnation(table), book

    def _with_columns(self, keys: tuple[str, ...]) -> TableMetadata:
        if not self._load.owned:
            return self._book.with_columns(None, (), frozenset()) if self._anew else self._book
        return self._book.with_columns(self._schema, keys, frozenset(self._as_text))

    def _closed(self, book: TableMetadata, state: TableState) -> TableMetadata:
        if (rejects := self._load.rejects()) is not None:
            book = book.with_rejects(self._store, state.pipeline, rejects)
        book = book.model_copy(update={"may_overlap": False})
        return book.with_states({**book.table_states(), state.pipeline: state})

    def _fill(self, merge: Merge) -> None:
        for documents in self._documents():
            merge.stage(documents)
        for spool, take in ((self._departed, merge.depart), (self._survivors, merge.survive)):
            for batch in spool.batches(PAGE_ROWS):
                # A key that cannot be stored is not in the table.
                for documents in sift(batch, partial(self._codec.documents, as_text=self._as_text), lambda *_: None):
                    take(documents)

    def _documents(self) -> Iterator[list[Document]]:
        for (block,) in self._raw.execute("SELECT block FROM raw ORDER BY rowid"):
            yield self._codec.load(block)["page"]
        for batch in self._rows.batches(PAGE_ROWS):
            yield from sift(batch, self._encoded, self._incoming.refuse and self._hand_back)

    def _encoded(self, batch: pa.RecordBatch) -> list[Document]:
        if ID in batch.schema.names and batch.column(ID).null_count:
            raise BadValueError(ID, "is the document's id, and holds a NULL.")
        documents = self._codec.documents(batch, self._as_text)
        for document in documents:
            self._codec.dump(document)
        return documents

    def _apply(self, table: str, actions: Sequence[Action]) -> list[Document]:
        """Gives the documents that were refused."""
        self._lease.confirm()
        refused = self._store.apply(table, actions) if actions else {}
        for index, reason in refused.items():
            if actions[index].kind == "delete" or actions[index].document.get(self._load.end_column or "") is not None:
                raise AdapterError(f"A document cannot be deleted: {reason}.", ErrorCode.UPLOAD_FAILED)
            self._refuse(actions[index].document, reason)
        return [actions[index].document for index in refused]

    def _refuse(self, document: Document, reason: str) -> None:
        error = AdapterError(f"The {self._store.noun} refuses a row: {reason}.", ErrorCode.VALIDATION_FAILED)
        if self._incoming.refuse is None:
            raise error
        self._hand_back(self._codec.batch([document], self._load.schema), error)

    def _hand_back(self, rows: pa.RecordBatch, error: AdapterError) -> None:
        assert self._incoming.refuse is not None
        self._incoming.refuse(rows.rename_columns(self._incoming.schema.names), error)

    def _tidy(self) -> None:
        # Otherwise the next run does it.
        with suppress(AdapterError):
            self._lease.confirm()
            self._store.drop_drafts(self._load.table)


def _form(field: pa.Field) -> tuple[str, str]:
    is_list = family(field.type) == "list"
    return family(field.type), family(field.type.value_type) if is_list else ""
