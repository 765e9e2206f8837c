"""The JSON Schemas of a model's answers. Each answer is checked here too, since a server may ignore them."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import orjson

from openetl_dagster.config.problems import suggest
from openetl_dagster.flows.model import OPERATIONS

Step = dict[str, Any]
FINISH, UNDO = "finish", "undo"
MAX_CHARACTERS = 100_000
# Not offered to the model. `right_schema_columns` could read columns that the user did not declare, and a lambda needs
# no `input_columns`.
_NOT_OFFERED = {("bind", "right_schema_columns"), ("union", "right_schema_columns"), ("application", "input_columns")}


class BadAnswerError(Exception):
    """Its message is sent back to the model."""


def _object(properties: Mapping[str, Any]) -> dict[str, Any]:
    """In the strict form that OpenAI asks for."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _choice(names: Collection[str]) -> dict[str, Any]:
    return {"type": "string", "enum": list(names)}


def _portable(schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps only the JSON Schema keywords that all providers accept."""
    if "$ref" in schema:
        return _portable(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        return {"anyOf": [_portable(one, definitions) for one in schema["anyOf"]]}
    if "properties" in schema:
        return _object({name: _portable(one, definitions) for name, one in schema["properties"].items()})
    if "additionalProperties" in schema:
        # A strict schema cannot have free keys.
        return {"type": "array", "items": _object({"value": {"type": "string"}, "column": {"type": "string"}})}
    if "items" in schema:
        return {"type": "array", "items": _portable(schema["items"], definitions)}
    return {key: schema[key] for key in ("type", "enum") if key in schema}


@cache
def fields(operation_type: str) -> dict[str, Any]:
    if operation_type in (FINISH, UNDO):
        return {}
    schema = OPERATIONS[operation_type].model_json_schema()
    properties = _portable(schema, schema.get("$defs", {}))["properties"]
    offered = [name for name in properties if (operation_type, name) not in _NOT_OFFERED]
    return {name: properties[name] for name in sorted(offered, key=lambda name: name == "output_column")}


def source_schema(inputs: Collection[str]) -> dict[str, Any]:
    return _object({"source": _choice(inputs)})


def step_schema(inputs: Collection[str]) -> dict[str, Any]:
    def variant(name: str) -> dict[str, Any]:
        own = {key: _choice(inputs) if key == "right_file_path" else one for key, one in fields(name).items()}
        return _object({"operation_type": _choice([name]), **own})

    return _object({"operation": {"anyOf": [variant(name) for name in (*OPERATIONS, UNDO, FINISH)]}})


def _decoded(answer: str) -> dict[str, Any]:
    if len(answer) > MAX_CHARACTERS:
        raise BadAnswerError("the answer is too long.")
    try:
        # Some models put a code fence around it.
        decoded: dict[str, Any] = orjson.loads(answer[answer.find("{") : answer.rfind("}") + 1])
    except orjson.JSONDecodeError:
        raise BadAnswerError("the answer is not one complete JSON object.") from None
    return decoded


def _one_of(value: object, known: Collection[str], key: str) -> str:
    if not isinstance(value, str) or value not in known:
        raise BadAnswerError(f"{key} must be one of: {', '.join(known)}.")
    return value


def read_source(answer: str, inputs: Collection[str]) -> str:
    return _one_of(_decoded(answer).get("source"), inputs, "source")


def read_step(answer: str, inputs: Collection[str]) -> Step:
    """Returns the operation as it is written in a flow file."""
    decoded = _decoded(answer)
    written = decoded.get("operation", decoded)
    if not isinstance(written, dict):
        raise BadAnswerError("operation must be one JSON object.")
    name = _one_of(written.pop("operation_type", None), (*OPERATIONS, UNDO, FINISH), "operation_type")
    given = {key: value for key, value in written.items() if value is not None or key == "value"}
    step = {key: value for key, value in given.items() if (name, key) not in _NOT_OFFERED}
    for key in step.keys() - fields(name).keys():
        raise BadAnswerError(f'{name} has no key "{key}". {suggest(key, fields(name), "Keys here")}')
    if "right_file_path" in fields(name):
        _one_of(step.get("right_file_path"), inputs, "right_file_path")
    if name == "unfold" and not step.get("keys"):
        # Otherwise values of rows would become names of columns, and reach the model.
        raise BadAnswerError("unfold needs keys: the values of key_column that are to become columns.")
    if name == "filter" and "function_str" in step:
        step = {key: value for key, value in step.items() if key not in ("operator", "value")}
    if isinstance(pairs := step.get("mapping"), list):
        if not all(isinstance(pair, dict) and pair.keys() == {"value", "column"} for pair in pairs):
            raise BadAnswerError("each item of mapping must have value and column.")
        step["mapping"] = {str(pair["value"]): pair["column"] for pair in pairs}
    return {"operation_type": name, **step}
