"""Collections."""

import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import bson
from pymongo import DeleteOne, InsertOne, ReadPreference, UpdateOne, errors
from pymongo.client_session import ClientSession

from openetl_dagster.adapters.documents.codec import Document
from openetl_dagster.adapters.documents.inference import ID, MAX_FIELDS, Census
from openetl_dagster.adapters.documents.mongodb import MongoConfig, queries
from openetl_dagster.adapters.documents.mongodb.client import UNAUTHORIZED, connect, failure, translated
from openetl_dagster.adapters.documents.mongodb.values import OPTIONS, BsonCodec
from openetl_dagster.adapters.documents.store import PAGE_ROWS, Action, Column, Design, Pages, Scan, Store, short_hash
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.state import BOOKKEEPING
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config

_NOTES, _KEY_INDEX = f"{BOOKKEEPING}state", f"{BOOKKEEPING}key"
_ROW_ERRORS = {
    2: "a value is not allowed there",
    15: "it is nested too deeply",
    52: f"a name in its {ID} starts with $",
    53: f"its {ID} has a type that cannot be an id",
    121: "it fails the collection's validator",
    171: "two of its arrays are in one index",
    10334: "it would be larger than 16 MB",
    11000: "it repeats a value of a unique index",
    16755: "it has no valid shape for a geospatial index",
    17419: "it would be larger than 16 MB",
}
_reading, _writing = translated(ErrorCode.DOWNLOAD_FAILED), translated(ErrorCode.UPLOAD_FAILED)


class MongoStore(Store):
    noun = "collection"
    has_snapshots = False

    def __init__(self, connection: Connection[MongoConfig]) -> None:
        config = connection.config
        self.codec = BsonCodec(truncate_times=config.truncate_times)
        self._custom = queries.custom_filter(config.custom_query) if config.custom_query else {}
        self._trace = connection.trace or (lambda line: None)
        self._database = connect(connection)
        self.reads_primary = self._database.read_preference == ReadPreference.PRIMARY
        if connection.endpoint == "collection_insert":
            self._database = self._database.with_options(read_preference=ReadPreference.PRIMARY)
        self._notes = self._database[_NOTES]
        # The cluster's time and the operation's, of the last read from a secondary.
        self._read_at: tuple[Any, Any] | None = None

    def close(self) -> None:
        self._database.client.close()

    @_reading
    def tables(self) -> list[str]:
        listed = self._database.list_collections(nameOnly=True, authorizedCollections=True)
        names = [entry["name"] for entry in listed if entry["type"] != "view"]
        return sorted(name for name in names if not name.startswith((BOOKKEEPING, "system.")))

    def address(self, table: str) -> str:
        return f"mongodb/{self.table_id(table) or table}"

    def table_id(self, table: str) -> str | None:
        if (entry := self._entry(table)) is None:
            return None
        found = entry.get("info", {}).get("uuid")
        return found.hex() if found else f"{self._database.name}.{table}"

    def definition(self, table: str) -> str | None:
        entry = self._entry(table) or {}
        if entry.get("type") != "view":
            return entry.get("info", {}).get("uuid", b"").hex() or None
        options = entry["options"]
        return short_hash(f"{bson.encode(options).hex()}/{self.definition(options['viewOn'])}")

    @_reading
    def count(self, table: str) -> int:
        return self._database[table].estimated_document_count()

    @_reading
    def activity(self, table: str) -> str:
        if (self._entry(table) or {}).get("type") != "collection":
            raise invalid_config("A sensor cannot watch a view or a time series. Use a schedule.")
        shards = self._database[table].aggregate([{"$collStats": {"storageStats": {}, "latencyStats": {}}}])
        counters = [
            (one["storageStats"]["count"], one["storageStats"]["size"], one["latencyStats"]["writes"]["ops"])
            for one in shards
        ]
        return f"{self.table_id(table)}/{sorted(counters)}"

    @_reading
    def census(self, scan: Scan) -> Census:
        entry, query = self._entry(scan.table) or {}, self._query(scan)
        options: dict[str, Any] = {"allowDiskUse": True}
        if "collation" in entry.get("options", {}) and entry["type"] != "view":
            # The collation could take two names for one, and the user's filter may rely on it.
            query, options = queries.narrowed(scan, collated=True), {**options, "collation": {"locale": "simple"}}
        self._trace(f"survey {scan.table}: {_outline(query)}")
        stages: list[Document] = [
            {"$match": query},
            *([{"$limit": scan.top}] if scan.top else []),
            *queries.census_stages(20 * MAX_FIELDS),
        ]
        with self._session() as session:
            return queries.census_of(self._database[scan.table].aggregate(stages, session, **options))

    def scan(self, scan: Scan) -> Pages:
        options: dict[str, Any] = {"batch_size": scan.page_rows, "limit": scan.top or 0}
        if scan.fields is not None and all(map(queries.is_path, scan.fields)):
            options["projection"] = dict.fromkeys([ID, *scan.fields], True)
        if scan.order:
            options |= {"sort": [(scan.order.field, 1 if scan.order.type == "asc" else -1)], "allow_disk_use": True}
        return self._find(scan.table, self._query(scan), options)

    def can_order(self, table: str, column: Column, *, exactly: bool) -> bool:
        sort = queries.sort_of(column, collated=self._is_collated(table))
        return sort is not None and "double" not in column.kinds and not (exactly and sort == "time text")

    def lookup(self, table: str, keys: Sequence[str], documents: Sequence[Document]) -> Pages:
        def among(key: str) -> Document:
            values = [document.get(key) for document in documents]
            field = {"$getField": {"field": {"$literal": key}, "input": "$$ROOT"}}
            return {key: {"$in": values}} if queries.is_path(key) else {"$expr": {"$in": [field, {"$literal": values}]}}

        return self._find(table, {"$and": list(map(among, keys))}, {"batch_size": PAGE_ROWS})

    def hashed_id(self, digest: bytes) -> bson.ObjectId:
        return bson.ObjectId(digest[:12])

    def check(self, table: str, design: Design, *, merges: bool) -> None:
        with translated(ErrorCode.UPLOAD_FAILED):
            self._database.get_collection(table)
        entry = self._entry(table)
        if entry and (entry["type"] != "collection" or entry["options"].get("capped")):
            raise invalid_config(f'"{table}" is a view, a time series or capped, and cannot be a target.')
        if table.startswith((BOOKKEEPING, "system.")):
            raise invalid_config(f'The name "{table}" is reserved. Choose another target table.')
        if entry and not merges and self._is_sharded(table):
            raise invalid_config(f'"{table}" is sharded, so it cannot be replaced in one step. Use mode: upsert.')

    @_writing
    def draft(self, table: str, design: Design) -> str:
        name, entry = f"{self._draft_prefix(table)}{uuid.uuid4().hex[:8]}", self._entry(table)
        self._trace(f"create {name}")
        self._database.create_collection(name, check_exists=False, **(entry["options"] if entry else {}))
        indexes = [index for index in self._indexes(table) if index["name"] != _KEY_INDEX] if entry else []
        key = dict.fromkeys(design.keys, 1)
        is_ours = entry is None or design.earlier is not None
        is_new = all(list(index["key"]) != list(key) for index in indexes)
        if is_ours and is_new and key and ID not in key and all(map(queries.is_path, key)):
            indexes.append({"name": _KEY_INDEX, "key": key, "unique": True})
        self._add_indexes(name, indexes)
        return name

    @_writing
    def trial(self, table: str, design: Design) -> tuple[str, bool] | None:
        options = (self._entry(table) or {})["options"]
        # The merge itself keeps its key unique, and a plain index of one field takes any value.
        strict = [
            index
            for index in self._indexes(table)
            if list(index["key"]) != list(design.keys)
            and (index.get("unique") or len(index["key"]) > 1 or {*index["key"].values()} - {1, -1})
        ]
        if not strict and "validator" not in options:
            return None
        name = f"{self._draft_prefix(table)}trial"
        self._trace(f"create {name}")
        self._database.create_collection(name, check_exists=False, **options)
        has_rows = any(index.get("unique") for index in strict) or options.get("validationLevel") == "moderate"
        if has_rows:
            bypass = {"bypassDocumentValidation": True} if "validator" in options else {}
            self._database[table].aggregate([{"$merge": {"into": name}}], None, None, None, **bypass)
        self._add_indexes(name, strict)
        return name, has_rows

    @_writing
    def apply(self, table: str, actions: Sequence[Action]) -> dict[int, str]:
        self._trace(f"write {len(actions)} documents to {table}")
        try:
            self._database[table].bulk_write(list(map(_operation, actions)), ordered=False)
        except errors.BulkWriteError as error:
            if error.details["writeConcernErrors"]:
                raise AdapterError("MongoDB did not confirm a write.", ErrorCode.TIMEOUT) from None
            return {item["index"]: _reason(item) for item in error.details["writeErrors"]}
        return {}

    @_writing
    def swap(self, draft: str, table: str) -> None:
        self._trace(f"rename {draft} to {table}")
        self._database[draft].rename(table, dropTarget=True)

    @_writing
    def drop_drafts(self, table: str) -> None:
        pattern = {"$regex": f"^{re.escape(self._draft_prefix(table))}"}
        for name in self._database.list_collection_names(filter={"name": pattern}):
            self._notes.delete_one({ID: f"book:{self.table_id(name)}"})
            self._database.drop_collection(name)

    @_reading
    def note(self, name: str) -> str | None:
        try:
            found = self._notes.find_one({ID: name})
        except errors.OperationFailure as error:
            # A user who may read only some collections.
            if error.code != UNAUTHORIZED:
                raise
            return None
        return str(found["text"]) if found else None

    @_writing
    def save_note(self, name: str, text: str | None) -> None:
        if text is None:
            self._notes.delete_one({ID: name})
        else:
            self._notes.replace_one({ID: name}, {"text": text}, upsert=True)

    @_writing
    def swap_note(self, name: str, old: str | None, new: str | None) -> bool:
        if old is None:
            with suppress(errors.DuplicateKeyError):
                return self._notes.insert_one({ID: name, "text": new}).acknowledged
            return False
        if new is None:
            return bool(self._notes.delete_one({ID: name, "text": old}).deleted_count)
        return bool(self._notes.replace_one({ID: name, "text": old}, {"text": new}).matched_count)

    def _find(self, table: str, query: Document, options: Mapping[str, Any]) -> Pages:
        self._trace(f"find in {table}: {_outline(query)}")
        with (
            translated(ErrorCode.DOWNLOAD_FAILED),
            self._session() as session,
            self._database[table].find_raw_batches(query, session=session, **options) as batches,
        ):
            # The server ends a batch at 16 MB.
            yield from filter(None, (bson.decode_all(cast(bytes, batch), OPTIONS) for batch in batches))

    @contextmanager
    def _session(self) -> Iterator[ClientSession | None]:
        """Each read may go to another secondary, which must first catch up with what the reads before it have seen.

        Otherwise one member could give the watermark, and another that lags could give the rows.
        """
        if self.reads_primary:
            yield None
            return
        with self._database.client.start_session(causal_consistency=True) as session:
            if self._read_at:
                session.advance_cluster_time(self._read_at[0])
                session.advance_operation_time(self._read_at[1])
            try:
                yield session
            finally:
                if session.cluster_time and session.operation_time:
                    self._read_at = session.cluster_time, session.operation_time

    def _query(self, scan: Scan) -> Document:
        ours = queries.narrowed(scan, collated=self._is_collated(scan.table)) if scan.filter else {}
        return {"$and": [self._custom, ours]} if self._custom and ours else self._custom or ours

    @_reading
    def _entry(self, table: str) -> Mapping[str, Any] | None:
        return next(self._database.list_collections(filter={"name": table}), None)

    def _is_collated(self, table: str) -> bool:
        return "collation" in (self._entry(table) or {}).get("options", {})

    @_reading
    def _is_sharded(self, table: str) -> bool:
        is_router = self._database.client.is_mongos
        return is_router and bool(self._database.command("collStats", table).get("sharded"))

    def _indexes(self, table: str) -> list[Document]:
        return [dict(index) for index in self._database[table].list_indexes() if index["name"] != "_id_"]

    def _add_indexes(self, table: str, indexes: list[Document]) -> None:
        if indexes := [index for index in indexes if not index.get("clustered")]:
            self._database.command("createIndexes", table, indexes=indexes)

    def _draft_prefix(self, table: str) -> str:
        return f"{BOOKKEEPING}draft_{short_hash(table)}_"


def _operation(action: Action) -> InsertOne[Document] | UpdateOne | DeleteOne:
    document = action.document
    if action.kind == "create":
        return InsertOne(document)
    same = {ID: {"$eq": document[ID]}}
    if action.kind == "delete":
        return DeleteOne(same)
    # Unlike $set, this takes any name as it is. Fields that others write meanwhile stay.
    result: Document = {
        "$mergeObjects": ["$$ROOT", {"$literal": {n: document[n] for n in action.changed if n in document}}]
    }
    gone = [name for name in action.changed if name not in document]
    removals = [{"$unsetField": {"field": {"$literal": name}, "input": "$$ROOT"}} for name in gone]
    return UpdateOne(same, [{"$replaceWith": stage} for stage in (result, *removals)])


def _reason(item: Mapping[str, Any]) -> str:
    if item["code"] not in _ROW_ERRORS:
        raise failure(item, ErrorCode.UPLOAD_FAILED)
    return _ROW_ERRORS[item["code"]] + (f" ({', '.join(item['keyPattern'])})" if "keyPattern" in item else "")


def _outline(query: Any) -> Any:
    """The query without its values."""
    if isinstance(query, dict):
        return {key: "…" if key in ("$in", "$literal") else _outline(value) for key, value in query.items()}
    return list(map(_outline, query)) if isinstance(query, list) else "…"
