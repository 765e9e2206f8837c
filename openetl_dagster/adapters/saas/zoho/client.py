"""Zoho's errors, and an account's fields."""

from typing import Any

from openetl_dagster.adapters.api.client import Call, Reply
from openetl_dagster.adapters.api.reading.paging import records_at
from openetl_dagster.adapters.saas.crm import NUMBER
from openetl_dagster.adapters.saas.crm.fields import CrmClient
from openetl_dagster.adapters.saas.zoho import CRM, ZohoConfig

_DATA_TYPES = {"datetime": "timestamptz", "date": "date", "currency": NUMBER, "bigint": "text"}
_JSON_TYPES = {"integer": "integer", "double": NUMBER, "boolean": "boolean", "jsonobject": "json", "jsonarray": "json"}
_ADVICE = {
    "OAUTH_SCOPE_MISMATCH": "Run `openetl auth` again, to grant the scopes that the pipelines need",
    "INVALID_TOKEN": "Check config.region and config.environment",
    "TOO_MANY_REQUESTS": "The credits of the last 24 hours may be used up",
}


class ZohoClient(CrmClient[ZohoConfig]):
    def fields(self, path: str) -> dict[str, str]:
        reply = self.send(Call(f"{CRM}settings/fields", {"module": path.removeprefix(CRM).partition("/")[0]}))
        return {
            one["api_name"]: _DATA_TYPES.get(one["data_type"]) or _JSON_TYPES.get(one.get("json_type"), "text")
            for one in records_at(reply, "fields")
        }

    def explain(self, reply: Reply) -> str:
        if not (isinstance(reply.body, dict) and "code" in reply.body):
            return super().explain(reply)
        return ". ".join(filter(None, [error_text(reply.body), _ADVICE.get(reply.body["code"])]))

    def may_be_expired(self, reply: Reply) -> bool:
        # Zoho gives only ten tokens in ten minutes.
        return reply.get("code") != "OAUTH_SCOPE_MISMATCH" and super().may_be_expired(reply)


def error_text(error: dict[str, Any]) -> str:
    details = error.get("details") or {}
    if details.get("errors"):
        return "; ".join(map(error_text, details["errors"]))
    name = details.get("api_name") or details.get("param_name")
    return f"{error.get('code')}{f' ({name})' if name else ''}: {str(error.get('message')).rstrip('.')}"
