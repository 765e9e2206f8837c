"""Describes adapters and configuration models, for the CLI and the reference docs."""

from dataclasses import asdict
from datetime import timedelta
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from openetl_dagster.core.adapter import Adapter
from openetl_dagster.engine.modes import write_modes

Table = tuple[list[str], list[list[str]]]


def describe_adapter(adapter: Adapter) -> dict[str, Any]:
    names = ("id", "name", "type", "category", "image", "actions", "aliases", "credential_type", "extra")
    return {
        **{name: getattr(adapter, name) for name in names},
        "capabilities": asdict(adapter.capabilities) | {"modes": write_modes(adapter)},
        "endpoints": [{"id": e.id, "action": e.action, "description": e.description} for e in adapter.endpoints],
        "config": adapter.config_model.model_json_schema(),
        "credentials": adapter.credential_model and adapter.credential_model.model_json_schema(),
    }


def adapter_tables(adapter: Adapter) -> list[Table]:
    endpoints = [[f"`{endpoint.id}`", endpoint.action, endpoint.description] for endpoint in adapter.endpoints]
    tables = [(["Endpoint", "Action", "Meaning"], endpoints), model_table(adapter.config_model, "Config key")]
    if adapter.credential_model:
        tables.append(model_table(adapter.credential_model, f"Credential key (`type: {adapter.credential_type}`)"))
    for kind, model in adapter.other_credentials.items():
        if model is not adapter.credential_model:
            tables.append(model_table(model, f"Credential key (`type: {kind}`)"))
    return [table for table in tables if table[1]]


def model_table(model: type[BaseModel], heading: str = "Key") -> Table:
    fields = model.model_fields.items()
    rows = [[f"`{field.alias or name}`", _default(field), field.description or ""] for name, field in fields]
    return [heading, "Default", "Meaning"], rows


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.is_required():
        return "required"
    if field.default_factory or value in (None, (), ""):
        return ""
    if isinstance(value, timedelta):
        hours, rest = divmod(value, timedelta(hours=1))
        return f"`{value.total_seconds():g}s`" if rest else f"`{hours}h`"
    if isinstance(value, tuple):
        return f"`[{', '.join(value)}]`"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"
