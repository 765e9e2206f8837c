"""Columns as JSON Schema, and rows as the JSON objects that fit it."""

import base64
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.adapters.connectors.columns import TYPE_HINT
from openetl_dagster.types.columns import family, is_number_text, storage, with_values
from openetl_dagster.types.text import to_json, to_text

_ANY_JSON = ["object", "array", "string", "number", "boolean"]
_PROTOCOL_TYPES = ("text", "integer", "float", "boolean", "date", "time", "timestamp", "timestamptz", "binary")
_SCHEMAS: dict[str, dict[str, Any]] = {
    "boolean": {"type": "boolean"},
    "integer": {"type": "integer"},
    "float": {"type": "number"},
    "decimal": {"type": "number"},
    "binary": {"contentEncoding": "base64"},
    "uuid": {"format": "uuid"},
    "date": {"format": "date"},
    "timestamp": {"format": "date-time", "airbyte_type": "timestamp_without_timezone"},
    "timestamptz": {"format": "date-time", "airbyte_type": "timestamp_with_timezone"},
    "time": {"format": "time", "airbyte_type": "time_without_timezone"},
    "nested": {"type": "object"},
    "json": {"type": _ANY_JSON},
    # An API's field that had no value in the sampled rows.
    "null": {"type": _ANY_JSON},
}


def json_schema(schema: pa.Schema) -> dict[str, Any]:
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "additionalProperties": True,
        "properties": {field.name: _property(field) for field in schema},
    }


def json_objects(batch: pa.RecordBatch) -> list[bytes]:
    pieces: list[Any] = []
    for field, array in zip(batch.schema, batch.columns, strict=True):
        pieces += [f"{',' if pieces else '{'}{orjson.dumps(field.name).decode()}:", _values(array, field)]
    objects: list[bytes] = pc.binary_join_element_wise(*pieces, "}", "").view(pa.binary()).to_pylist()
    return objects


def _property(field: pa.Field, *, is_item: bool = False) -> dict[str, Any]:
    kind, hint = family(field.type), _hint(field)
    schema = {"type": "string"} | _SCHEMAS.get("decimal" if is_number_text(field) else kind, {})
    if kind == "list":
        schema = {"type": "array", "items": _property(pa.field("", field.type.value_type), is_item=True)}
    if hint and (is_item or hint not in _PROTOCOL_TYPES):
        schema[TYPE_HINT] = hint
    kinds = schema["type"]
    return schema | {"type": ["null", *([kinds] if isinstance(kinds, str) else kinds)]}


def _hint(field: pa.Field) -> str | None:
    type_, kind = field.type, family(field.type)
    if pa.types.is_dictionary(type_):
        return _hint(field.with_type(type_.value_type))
    if is_number_text(field) or (kind == "decimal" and not 0 <= type_.scale <= type_.precision):
        return "number"
    if kind == "decimal" or pa.types.is_uint64(type_):
        return f"decimal({getattr(type_, 'precision', 20)},{getattr(type_, 'scale', 0)})"
    if kind in ("timestamp", "timestamptz") and type_.unit == "ns":
        return f"{kind}_ns"
    return None if kind in ("null", "list", "nested") else kind


def _values(array: pa.Array, field: pa.Field) -> pa.Array:
    """JSON has no NaN and no Infinity, so they go as strings."""
    kind = family(field.type)
    if kind == "list":
        plain = storage(array)
        items = _values(plain.flatten(), pa.field("", plain.type.value_type))
        text = pc.binary_join_element_wise("[", pc.binary_join(with_values(plain, items), ","), "]", "")
    elif kind in ("timestamp", "timestamptz"):
        text = pc.binary_join_element_wise('"', pc.replace_substring(to_text(array), " ", "T"), '"', "")
    elif kind == "binary":
        encoded = [one if one is None else base64.b64encode(one).decode() for one in storage(array).to_pylist()]
        text = to_json(pa.array(encoded, pa.string()))
    elif is_number_text(field):
        is_number = pc.match_substring_regex(to_text(array), r"^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$")
        text = pc.if_else(is_number, to_text(array), to_json(array))
    elif kind in ("json", "nested"):
        # A document may be laid out over several lines, but a message must be one line.
        text = pc.replace_substring_regex(to_json(array), r"[\r\n]", " ")
    else:
        text = to_json(array)
    return text.cast(pa.string()).fill_null("null")
