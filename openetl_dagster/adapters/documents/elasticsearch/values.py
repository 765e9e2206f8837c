"""Converts Arrow columns to JSON values and back, and collects their statistics for schema inference."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from typing import Any

import orjson
import pyarrow as pa

from openetl_dagster.adapters.documents.codec import Codec, Document
from openetl_dagster.adapters.documents.elasticsearch.mappings import ROUTING
from openetl_dagster.adapters.documents.inference import ID, NUMBERS, FieldStats, TableStats, check_width
from openetl_dagster.types.columns import INSTANTS, family
from openetl_dagster.types.errors import BadValueError, validation_failed
from openetl_dagster.types.records import dumps, loads

ID_BYTES = 512
# A request may hold 100 MB.
_MAX_BYTES = 95 * 2**20
_MAX_DEPTH = 200
_ISO_TIME = re.compile(r"(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d(?::\d\d(?:\.(\d{1,9}))?)?)(Z|[+-]\d\d(?::?\d\d)?)?)?")
_TYPES: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "long": (int,),
    "double": (float,),
    "decimal": (int, Decimal),
    "string": (str,),
    "date": (str,),
    "array": (list,),
    "object": (dict,),
}
_KINDS = {"boolean": {"bool"}, "integer": NUMBERS - {"double"}, "float": NUMBERS | {"string"}, "list": {"array"}}


class JsonCodec(Codec):
    dialect, python_types = "elasticsearch", _TYPES

    def dump(self, document: Document) -> bytes:
        if ID in document and not 0 < len(document[ID].encode()) <= ID_BYTES:
            raise BadValueError(ID, f"is the document's id, and is empty or longer than {ID_BYTES} bytes.")
        data = encoded(document)
        if len(data) > _MAX_BYTES:
            raise validation_failed("A row is larger than a request may be (95 MB).")
        return data

    def load(self, data: bytes) -> Document:
        return dict(loads(data))

    def kinds(self, field: pa.Field, *, as_text: bool) -> frozenset[str]:
        kind = family(field.type)
        return frozenset(() if kind == "null" else _KINDS.get(kind, {"string", "date"}))

    def stored(self, field: pa.Field) -> pa.Field:
        return pa.field(ID, pa.string()) if field.name == ID else super().stored(field)

    def documents(self, batch: pa.RecordBatch, as_text: Collection[str]) -> list[Document]:
        documents = super().documents(batch, as_text)
        for document in documents if ROUTING in batch.schema.names else ():
            if document[ROUTING] is None:
                del document[ROUTING]
        return documents

    def encode(self, array: pa.Array, field: pa.Field, *, as_text: bool) -> list[Any]:
        values = super().encode(array, field, as_text=as_text)
        if family(field.type) == "float":
            return [value if value is None or math.isfinite(value) else self.text(value) for value in values]
        return values

    def decode(self, values: Sequence[Any], field: pa.Field) -> pa.Array:
        if family(field.type) in INSTANTS:
            values = [_in_full(value, family(field.type)) for value in values]
        return super().decode(values, field)

    def holdable(self, value: Any, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH or (isinstance(value, float) and not math.isfinite(value)):
            raise OverflowError
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self.holdable(item, depth + 1)
        return value


def encoded(document: Document) -> bytes:
    """Faster than `dumps`, which has to check for NaN. No document holds a NaN."""
    try:
        return orjson.dumps(document)
    except TypeError:
        return dumps(document).encode()


def _in_full(value: Any, kind: str) -> Any:
    """To the cluster, a time without a zone is UTC."""
    if kind != "timestamptz" or not isinstance(value, str) or not (found := _ISO_TIME.fullmatch(value)) or found[4]:
        return value
    return f"{found[1]}T{found[2] or '00:00'}Z"


def stats_of(pages: Iterable[list[Document]], dates: Collection[str]) -> TableStats:
    """`dates` are the fields that the index maps as such."""
    stats: TableStats = {}
    counts: Counter[str] = Counter()
    total = 0
    for page in pages:
        total += len(page)
        columns: dict[str, list[Any]] = defaultdict(list)
        for document in page:
            for name, value in document.items():
                columns[name].append(value)
        for name, values in columns.items():
            present = [value for value in values if value is not None]
            stats[name] = stats.get(name, FieldStats()) | _field_stats(present, is_date=name in dates)
            counts[name] += len(present)
        check_width(stats)
    for name, one in stats.items():
        one.gaps = counts[name] < total
        if "string" in one.kinds:
            one.kinds -= {"date"}
    return stats


def _field_stats(values: list[Any], *, is_date: bool) -> FieldStats:
    types = set(map(type, values))
    kinds = {kind for kind in ("bool", "double", "string", "array", "object") if _TYPES[kind][0] in types}
    whole = scale = 0
    if int in types:
        integers = [value for value in values if type(value) is int]
        low, high = min(integers), max(integers)
        kinds.add("long" if low >= -(2**63) and high < 2**63 else "decimal")
        whole = len(str(max(-low, high)))
    for number in [value for value in values if type(value) is Decimal] if Decimal in types else ():
        kinds.add("decimal")
        whole, scale = max(whole, number.adjusted() + 1), max(scale, -int(number.as_tuple().exponent))
    if is_date and types == {str} and all(times := list(map(_ISO_TIME.fullmatch, values))):
        kinds, scale = {"date"}, max(len(found[3] or "") for found in times if found)
    return FieldStats(kinds=frozenset(kinds), whole=whole, scale=scale)
