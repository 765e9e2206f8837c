"""Mappings from Arrow types, and the searches that a mapping allows."""

from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa

from openetl_dagster.adapters.documents.codec import Document
from openetl_dagster.adapters.documents.inference import ID
from openetl_dagster.adapters.documents.store import DocumentColumn, Scan, matching_values, push_down
from openetl_dagster.config.filters import Condition
from openetl_dagster.types.columns import INSTANTS, family, is_number_text
from openetl_dagster.types.errors import BadValueError

ROUTING = "_routing"
DATES = ("date", "date_nanos")
_VECTORS = ("dense_vector", "sparse_vector", "rank_vectors")
_METADATA = {
    "_data_stream_timestamp", "_doc_count", "_feature", "_field_names", "_ignored", "_index", "_nested_path",
    "_seq_no", "_source", "_tier", "_type", "_version",
}  # fmt: skip
# A term holds 32,766 bytes, and a character takes up to four.
_KEYWORD = {"type": "keyword", "ignore_above": 8191}
_INTEGER_BITS = {"long": 63, "integer": 31}
_EXACT_TYPES = ("keyword", "boolean", "double", "unsigned_long", *_INTEGER_BITS, "short", "byte", *DATES)


def mapping_for(field: pa.Field) -> Document | None:
    """A mapping that accepts every value of the type. A value that it cannot index, such as NaN, is still stored."""
    kind = family(field.type)
    if kind == "null" or field.name in (ID, ROUTING):
        return None
    if kind == "list":
        return mapping_for(field.with_type(field.type.value_type))
    if kind in ("float", "decimal") or is_number_text(field):
        return {"type": "double", "ignore_malformed": True}
    if kind in INSTANTS:
        return {"type": "date", "ignore_malformed": True}
    by_kind: dict[str, Document] = {
        "boolean": {"type": "boolean"},
        "integer": {"type": "unsigned_long" if pa.types.is_uint64(field.type) else "long"},
        "text": {"type": "text", "fields": {"keyword": _KEYWORD}},
        "json": {"type": "object", "enabled": False},
    }
    return by_kind.get(kind, _KEYWORD)


def check_names(names: list[str]) -> None:
    for name in names:
        parts = name.split(".")
        if name in _METADATA or not all(part.strip() for part in parts) or (parts[0] == ID and name != ID):
            raise BadValueError(name, "has a name that an index does not allow. Rename it.")
        for end in range(1, len(parts)):
            if (parent := ".".join(parts[:end])) in names:
                raise BadValueError(name, f'would be a part of "{parent}" in an index. Rename one of them.')


def mapped(mapping: Mapping[str, Any], name: str) -> Any:
    found: Any = mapping
    for part in name.split("."):
        found = (found or {}).get("properties", {}).get(part)
    return found


def has_vectors(mapping: Mapping[str, Any]) -> bool:
    return mapping.get("type") in _VECTORS or any(map(has_vectors, mapping.get("properties", {}).values()))


def exact_field(entry: Mapping[str, Any] | None, name: str) -> tuple[str, str] | None:
    """The name and type under which the field's whole values are indexed."""
    choices = {name: entry, **{f"{name}.{sub}": one for sub, one in entry.get("fields", {}).items()}} if entry else {}
    for path, one in choices.items():
        has_iso_times = "optional_time" in one.get("format", "optional_time")
        is_whole = one.get("type") in _EXACT_TYPES
        if is_whole and has_iso_times and one.get("index", True) and not {"normalizer", "null_value"} & one.keys():
            return path, one["type"]
    return None


def is_comparable(column: DocumentColumn, type_: str) -> bool:
    kind = family(column.field.type)
    if kind in INSTANTS:
        return type_ in DATES
    plain = (kind, type_) in (("boolean", "boolean"), ("text", "keyword")) and not is_number_text(column.field)
    return plain or (kind == "integer" and type_ in _INTEGER_BITS)


def pushed_down(scan: Scan, fields: Mapping[str, tuple[str, str]]) -> Document | None:
    def test(condition: Condition) -> Document | None:
        column = scan.columns[condition.field]
        if condition.field not in fields or not is_comparable(column, fields[condition.field][1]):
            return None
        path, type_ = fields[condition.field]
        # Also true of a value that is too long or malformed to be indexed, which only the engine can judge.
        unindexed = {"bool": {"must_not": {"exists": {"field": path}}}}
        if condition.operator == "IS NULL":
            return unindexed
        wanted = matching_values(condition, column.field)
        query = wanted and _comparison(path, type_, *wanted)
        return _joined("OR", [query, unindexed]) if query else None

    return push_down(scan.filter, test, _joined)


def _joined(operator: str, parts: list[Document]) -> Document:
    return {"bool": {"filter": parts} if operator == "AND" else {"should": parts, "minimum_should_match": 1}}


def _comparison(path: str, type_: str, among: list[Any] | None, low: Any, high: Any) -> Document | None:
    if among is not None:
        values = [_value(type_, value, 0) for value in among]
        return None if None in values or type_ in DATES or len(values) > 60_000 else {"terms": {path: values}}
    ends = {"gte": _value(type_, low, -1), "lte": _value(type_, high, 1)}
    bounds = {name: value for name, value in ends.items() if value is not None}
    return {"range": {path: bounds}} if bounds and type_ != "boolean" else None


def _value(type_: str, value: Any, outwards: int) -> Any:
    """The value for a query, or None if the index cannot be searched for it. `outwards` widens a time's range."""
    if type_ in DATES:
        # The years that date_nanos holds.
        if not isinstance(value, date) or not 1970 < value.year < 2262:
            return None
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        moment = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC) + timedelta(milliseconds=outwards)
        return moment.isoformat(timespec="milliseconds")
    if isinstance(value, Decimal):
        return int(value) if value == int(value) and abs(value) < 2 ** _INTEGER_BITS[type_] else None
    return value
