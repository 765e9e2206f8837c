"""Indices. A table that a pipeline made is an alias for one index."""

import pickle
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice
from typing import IO, Any
from urllib.parse import quote

from openetl_dagster.adapters.documents.codec import Document
from openetl_dagster.adapters.documents.elasticsearch import ElasticConfig, mappings
from openetl_dagster.adapters.documents.elasticsearch.client import Client, ReplyTooLargeError, complete
from openetl_dagster.adapters.documents.elasticsearch.mappings import ROUTING
from openetl_dagster.adapters.documents.elasticsearch.values import ID_BYTES, JsonCodec, encoded, take_census
from openetl_dagster.adapters.documents.inference import ID, Census
from openetl_dagster.adapters.documents.store import PAGE_ROWS, Action, Column, Design, Pages, Scan, Store, short_hash
from openetl_dagster.config.filters import Filter, Group
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.state import VALID_FROM
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config
from openetl_dagster.types.records import dumps

# An index name cannot start with an underscore.
_OURS = "openetl-"
_NOTES = f"{_OURS}state"
# Settings that describe one index, and that a new one cannot be given.
_OWN_SETTINGS = ("uuid", "creation_date", "provided_name", "version.", "resize.", "history.", "blocks.", "verified_")
_WITH_VECTORS = {"exclude_vectors": False}
_USUAL_IGNORE_ABOVE = 256
_VERBS = {"create": "create", "update": "index", "delete": "delete"}
_UNSEARCHABLE = ("NaN", "Infinity", "-Infinity", "infinity", "-infinity")


class ElasticStore(Store):
    noun = "index"
    has_snapshots = True

    def __init__(self, connection: Connection[ElasticConfig]) -> None:
        self.codec = JsonCodec()
        self._resources = ExitStack()
        self._client = self._resources.enter_context(closing(Client(connection)))
        self._call = self._client.call
        # What a census has fetched, so that no document is transferred twice: its filter, file and page offsets.
        self._kept: dict[str, tuple[Filter | None, IO[bytes], list[int]]] = {}
        self._has_notes = False
        self._has_vectors: dict[str, bool] = {}
        self._knows_vectors: bool | None = None

    def close(self) -> None:
        self._resources.close()

    def end_read(self) -> None:
        while self._kept:
            self._kept.popitem()[1][1].close()

    def tables(self) -> list[str]:
        found = self._call("GET", "_resolve/index/*")
        names = [stream["name"] for stream in found["data_streams"]]
        for index in found["indices"]:
            ours = [alias for alias in index.get("aliases", ()) if index["name"].startswith(_prefix(alias))]
            names += ours if index["name"].startswith(_OURS) else [index["name"]]
        return sorted(name for name in names if not name.startswith("."))

    def address(self, table: str) -> str:
        return self.table_id(table) or f"{self._client.url}/{table}"

    def table_id(self, table: str) -> str | None:
        return ",".join(sorted(one["settings"]["index.uuid"] for one in self._definitions(table).values())) or None

    def definition(self, table: str) -> str | None:
        definitions = self._definitions(table).values()
        # The indices of a data stream or a rolling alias come and go, while its documents stay the same.
        if len(definitions) != 1 or "data_stream" in (one := next(iter(definitions))):
            return None
        return short_hash(dumps([one["settings"]["index.uuid"], one["aliases"].get(table, {}).get("filter")]))

    def drops_fields(self, table: str) -> bool:
        """Whether the mapping keeps some fields out of the documents that it gives back."""
        sources = (one["mappings"].get("_source", {}) for one in self._definitions(table).values())
        return any(source.get("includes") or source.get("excludes") for source in sources)

    def restrictions(self, table: str) -> set[str]:
        """`query` if the user's roles hide documents, and `field_security` if they hide fields."""
        # OpenSearch, a cluster without security and some API keys get no answer.
        told = self._call("GET", "_security/user/_privileges", absent=[400, 403, 404, 405, 410, 500]) or {}
        grants = [one for one in told.get("indices", ()) if {"read", "all"} & set(one["privileges"])]
        found = set()
        for index in self._definitions(table) if grants else ():
            fitting = [one for one in grants if any(fnmatchcase(n, p) for n in (table, index) for p in one["names"])]
            # Roles add up, so one without a restriction lifts it.
            found |= {key for key in ("query", "field_security") if fitting and all(one.get(key) for one in fitting)}
        return found

    def count(self, table: str) -> int:
        return int(self._call("GET", f"{_path(table)}/_count")["count"])

    def activity(self, table: str) -> str:
        # Elastic Serverless has no statistics, and elsewhere they take a privilege.
        if (stats := self._call("GET", f"{_path(table)}/_stats/docs?level=shards", absent=[403, 410])) is None:
            # Each write gives its document a higher sequence number.
            sums = {"size": 0, "track_total_hits": True, "aggs": {"writes": {"stats": {"field": "_seq_no"}}}}
            reply = self._call("POST", f"{_path(table)}/_search", sums)
            return short_hash(dumps([self.table_id(table), complete(reply)["total"], reply["aggregations"]]))
        indices = stats["indices"].values()
        changes = [
            (index["uuid"], number, max(copy["seq_no"]["max_seq_no"] for copy in copies))
            for index in indices
            for number, copies in index["shards"].items()
        ]
        return short_hash(repr(sorted(changes)))

    def census(self, scan: Scan) -> Census:
        self._kept.pop(scan.table, None)
        file, offsets = self._resources.enter_context(tempfile.TemporaryFile()), []  # noqa: SIM115

        def keeping(page: list[Document]) -> list[Document]:
            offsets.append(file.tell())
            pickle.dump(page, file)
            return page

        definitions = self._definitions(scan.table).values()
        known = [item for one in definitions for item in one["mappings"].get("properties", {}).items()]
        dates = {name for name, spec in known if spec.get("type") in mappings.DATES}
        try:
            with closing(self.scan(scan, capped=True)) as pages:
                if scan.top:
                    return take_census(islice(pages, 1), dates)
                census = take_census(map(keeping, pages), dates)
        except ReplyTooLargeError:
            file.close()
            return self.census(replace(scan, page_rows=max(scan.page_rows // 8, 1)))
        self._kept[scan.table] = scan.filter, file, offsets
        return census

    def scan(self, scan: Scan, *, capped: bool = False) -> Pages:
        within, file, offsets = self._kept.get(scan.table, (None, None, []))
        if file and not scan.order and _implies(scan.filter, within):
            for offset in offsets:
                file.seek(offset)
                yield pickle.load(file)
            return
        fields = self._exact_fields(scan.table) if scan.filter or scan.order else {}
        order = [{fields[scan.order.field][0]: scan.order.type}] if scan.order else ["_doc"]
        search = {"query": mappings.narrowed(scan, fields) or {"match_all": {}}, "sort": order, "size": scan.page_rows}
        # A name with a dot or a star would be taken for a path or a pattern.
        if scan.fields is not None and not any({*name} & {*".*"} for name in scan.fields):
            search["_source"] = [name for name in scan.fields if name != ID] or False
        self.show(scan.table)
        yield from self._search(scan.table, search, capped=capped)

    def can_order(self, table: str, column: Column, *, exactly: bool) -> bool:
        # The highest value must be that of the documents which were kept, and not of later ones.
        if exactly or (table in self._kept and self._kept[table][0] is None):
            return False
        field = self._exact_fields(table).get(column.field.name)
        return field is not None and mappings.is_comparable(column, field[1])

    def lookup(self, table: str, keys: Sequence[str], documents: Sequence[Document]) -> Pages:
        ids = [document.get(ID) or self.new_id(document, keys) for document in documents]
        ways: list[Document] = [{"ids": {"values": ids}}]
        fields = self._exact_fields(table, keys) if ID not in keys else {}
        if fields.keys() == set(keys):
            values = {
                key: [one[key] for one in documents if one.get(key) not in (None, *_UNSEARCHABLE)] for key in keys
            }
            ways.append({"bool": {"filter": [{"terms": {fields[key][0]: values[key]}} for key in keys]}})
            # A keyword that is longer than its mapping's ignore_above is not indexed.
            too_long = [key for key in keys if any(len(str(value)) > _USUAL_IGNORE_ABOVE for value in values[key])]
            ways += [{"bool": {"must_not": {"exists": {"field": fields[key][0]}}}} for key in too_long]
        return self._search(table, {"query": {"bool": {"should": ways}}, "sort": ["_doc"], "size": PAGE_ROWS})

    def new_id(self, document: Document, keys: Sequence[str]) -> str | None:
        if not keys:
            return None
        values = [document.get(key) for key in keys]
        text = self.codec.text(values[0]) if len(keys) == 1 else dumps(values)
        return text if 0 < len(text.encode()) <= ID_BYTES else short_hash(text) + short_hash(f"/{text}")

    def hashed_id(self, digest: bytes) -> str:
        return digest[:16].hex()

    def check(self, table: str, design: Design, *, merges: bool) -> None:
        mappings.check_names(design.schema.names)
        # A version's id holds its time, so the versions of a row can be found only by searching.
        for key in design.keys if VALID_FROM in design.keys else ():
            if not mappings.exact_field(mappings.mapping_for(design.schema.field(key)), key):
                raise invalid_config(
                    f'An index cannot be searched for the key "{key}". For a history, cast it to text.'
                )
        definitions = self._definitions(table)
        if table.startswith(_OURS):
            raise invalid_config(f'Names that start with "{_OURS}" are reserved. Choose another target index.')
        for definition in definitions.values():
            alias = definition["aliases"].get(table, {})
            if len(definitions) > 1 or "data_stream" in definition or alias.keys() - {"is_write_index", "is_hidden"}:
                raise invalid_config(
                    f'"{table}" is a data stream, or an alias with a filter, a routing or several indices, '
                    "and cannot be a target. Name one index."
                )
            if merges and not _has_source(definition["mappings"]):
                raise invalid_config(f'"{table}" does not keep its whole _source, so rows cannot be merged into it.')
            for key in design.keys if merges and design.earlier is None else ():
                spec = mappings.mapped(definition["mappings"], key)
                if not mappings.exact_field(spec, key) and (spec or self._has_other_ids(table, design.keys)):
                    raise invalid_config(f'"{table}" cannot be searched for the key "{key}". Map it as a keyword.')

    def draft(self, table: str, design: Design) -> str:
        name = f"{_prefix(table)}{uuid.uuid4().hex[:8]}-{table.encode()[:100].decode(errors='ignore')}"
        old: Document = next(
            iter(self._definitions(table).values()), {"settings": {}, "mappings": {"dynamic": "false"}}
        )
        settings = {k: v for k, v in old["settings"].items() if not k.removeprefix("index.").startswith(_OWN_SETTINGS)}
        mapping = old["mappings"]
        for before in design.earlier or ():
            now = design.schema.field(before.name) if before.name in design.schema.names else None
            if now is None or mappings.mapping_for(now) != mappings.mapping_for(before):
                parent, _, leaf = before.name.rpartition(".")
                (mappings.mapped(mapping, parent) or {} if parent else mapping).get("properties", {}).pop(leaf, None)
        mapping["properties"] = mapping.get("properties", {}) | _missing(mapping, design)
        limit = "index.mapping.total_fields.limit"
        settings[limit] = max(int(settings.get(limit, 1000)), 3 * len(design.schema))
        self._call("PUT", _path(name), {"settings": settings, "mappings": mapping})
        return name

    def trial(self, table: str, design: Design) -> tuple[str, bool] | None:
        (definition,) = self._definitions(table).values()
        specs = [(mappings.mapped(definition["mappings"], f.name), mappings.mapping_for(f)) for f in design.schema]
        has_pipeline = any(name.endswith("_pipeline") for name in definition["settings"])
        if design.earlier is not None and not has_pipeline and all(have in (None, ours) for have, ours in specs):
            return None
        return self.draft(table, design), False

    def extend(self, table: str, design: Design) -> None:
        (definition,) = self._definitions(table).values()
        if missing := _missing(definition["mappings"], design):
            self._call("PUT", f"{_path(table)}/_mapping", {"properties": missing})

    def apply(self, table: str, actions: Sequence[Action]) -> dict[int, str]:
        def lines(action: Action) -> bytes:
            body = dict(action.document)
            address = {ID: body.pop(ID, None), "routing": body.pop(ROUTING, None)}
            head = encoded({_VERBS[action.kind]: {name: value for name, value in address.items() if value is not None}})
            return head + b"\n" + (b"" if action.kind == "delete" else encoded(body) + b"\n")

        return self._client.bulk(_path(table), list(map(lines, actions)))

    def show(self, table: str) -> None:
        # A user who may only read cannot ask for this, and sees what the index's own refreshes show.
        self._call("POST", f"{_path(table)}/_refresh", absent=[403])

    def swap(self, draft: str, table: str) -> None:
        aliases: dict[str, Any] = {table: {}}
        actions: list[Document] = []
        for name, definition in self._definitions(table).items():
            aliases |= definition["aliases"] | ({} if name.startswith(_OURS) else {name: {}})
            actions.append({"remove_index": {"index": name}})
        actions += [{"add": {"index": draft, "alias": alias, **rules}} for alias, rules in aliases.items()]
        if not self._call("POST", "_aliases", {"actions": actions}).get("acknowledged"):
            raise AdapterError("The cluster did not confirm the swap of the alias.", ErrorCode.TIMEOUT)

    def drop_drafts(self, table: str) -> None:
        for name, definition in (
            self._call("GET", f"{_prefix(table)}*?flat_settings=true", absent=[404]) or {}
        ).items():
            if not definition["aliases"]:
                self.save_note(f"book:{definition['settings']['index.uuid']}", None)
                self._call("DELETE", _path(name), absent=[404])

    def note(self, name: str) -> str | None:
        found = self._call("GET", _note(name), absent=[403, 404])
        return str(found["_source"]["text"]) if found else None

    def save_note(self, name: str, text: str | None) -> None:
        if text is None:
            self._call("DELETE", _note(name), absent=[404])
        else:
            self._make_notes()
            self._call("PUT", _note(name), {"text": text})

    def swap_note(self, name: str, old: str | None, new: str | None) -> bool:
        self._make_notes()
        condition = "op_type=create"
        if old is not None:
            found = self._call("GET", _note(name), absent=[404])
            if not found or found["_source"]["text"] != old:
                return False
            condition = f"if_seq_no={found['_seq_no']}&if_primary_term={found['_primary_term']}"
        method, body = ("DELETE", None) if new is None else ("PUT", {"text": new})
        return self._call(method, f"{_note(name)}?{condition}", body, absent=[409]) is not None

    def _has_other_ids(self, table: str, keys: Sequence[str]) -> bool:
        """Whether the first documents have this key, but not the ids by which it could be found without a mapping."""
        with closing(self.scan(Scan(table, {}, fields=keys, page_rows=100))) as pages:
            keyed = [one for one in next(pages, []) if one.keys() >= set(keys)]
        return ID not in keys and any(one[ID] != self.new_id(one, keys) for one in keyed)

    def _make_notes(self) -> None:
        if not self._has_notes and not self._definitions(_NOTES):
            try:
                self._create_notes({"number_of_shards": 1, "auto_expand_replicas": "0-1"})
            except AdapterError as error:
                if error.context.get("status") != 400:
                    raise
                # Elastic Serverless decides on shards and replicas itself.
                self._create_notes({})
        self._has_notes = True

    def _create_notes(self, settings: Document) -> None:
        try:
            self._call("PUT", _NOTES, {"settings": {**settings, "hidden": True}, "mappings": {"enabled": False}})
        except AdapterError as error:
            # Another run may be first.
            if error.context.get("type") != "resource_already_exists_exception":
                raise

    def _must_ask_for_vectors(self, table: str) -> bool:
        """From 9.2, Elasticsearch leaves vectors out of _source unless asked. Much older ones refuse the question."""
        if table not in self._has_vectors:
            self._definitions(table)
        if self._has_vectors[table] and self._knows_vectors is None:
            question = {"size": 0, "_source": _WITH_VECTORS}
            self._knows_vectors = self._call("POST", f"{_path(table)}/_search", question, absent=[400]) is not None
        return self._has_vectors[table] and bool(self._knows_vectors)

    def _search(self, table: str, search: Document, *, capped: bool = False) -> Pages:
        fields = search.get("_source")
        if fields is not False and self._must_ask_for_vectors(table):
            search = {**search, "_source": _WITH_VECTORS | ({"includes": fields} if fields else {})}
        with closing(self._client.scroll(_path(table), search, capped=capped)) as pages:
            for hits in pages:
                # The cluster's own embeddings of semantic_text come with the vectors. It makes them anew on a write.
                for hit in hits if self._knows_vectors else ():
                    hit.get("_source", {}).pop("_inference_fields", None)
                if fields is None and "_source" not in hits[0]:
                    raise invalid_config(f'"{table}" does not keep its _source, so its documents cannot be read.')
                yield [{key: hit[key] for key in (ID, ROUTING) if key in hit} | hit.get("_source", {}) for hit in hits]

    def _definitions(self, table: str) -> dict[str, Document]:
        found: dict[str, Document] = self._call("GET", f"{_path(table)}?flat_settings=true", absent=[404]) or {}
        self._has_vectors[table] = any(mappings.has_vectors(one["mappings"]) for one in found.values())
        return found

    def _exact_fields(self, table: str, names: Sequence[str] = ()) -> dict[str, tuple[str, str]]:
        """Those that all of the table's indices map alike."""
        all_mappings = [definition["mappings"] for definition in self._definitions(table).values()]
        found = {
            name: {mappings.exact_field(mappings.mapped(mapping, name), name) for mapping in all_mappings}
            for name in names or [name for mapping in all_mappings for name in mapping.get("properties", ())]
        }
        return {name: way for name, ways in found.items() if len(ways) == 1 and (way := ways.pop())}


def _path(name: str) -> str:
    return quote(name, safe="")


def _note(name: str) -> str:
    return f"{_NOTES}/_doc/{_path(name)}"


def _prefix(table: str) -> str:
    return f"{_OURS}{short_hash(table)}-"


def _missing(mapping: Document, design: Design) -> Document:
    """A strict mapping is left to refuse what it does not know."""
    wanted = {f.name: mappings.mapping_for(f) for f in design.schema if not mappings.mapped(mapping, f.name)}
    return {} if mapping.get("dynamic") == "strict" else {name: spec for name, spec in wanted.items() if spec}


def _has_source(mapping: Document) -> bool:
    source = mapping.get("_source", {})
    return bool(source.get("enabled", True)) and not source.keys() & {"includes", "excludes"}


def _implies(root: Filter | None, part: Filter | None) -> bool:
    is_conjunction = isinstance(root, Group) and root.op == "AND"
    children = root.filters if is_conjunction and isinstance(root, Group) else ()
    return part is None or root == part or any(_implies(child, part) for child in children)
