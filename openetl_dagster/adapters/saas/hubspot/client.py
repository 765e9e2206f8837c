"""HubSpot's limits, and an account's properties."""

from openetl_dagster.adapters.api.client import Call, HttpError, Reply
from openetl_dagster.adapters.api.reading.paging import Record, records_at
from openetl_dagster.adapters.saas.crm import NUMBER
from openetl_dagster.adapters.saas.crm.fields import CrmClient
from openetl_dagster.adapters.saas.hubspot import OBJECTS, VERSION, HubSpotConfig

_TYPES = {"number": NUMBER, "datetime": "timestamptz", "date": "date", "bool": "boolean"}
_ACCOUNT_IS_MOVING = 477


class HubSpotClient(CrmClient[HubSpotConfig]):
    def fields(self, path: str) -> dict[str, str]:
        reply = self.send(Call(f"/crm/properties/{VERSION}/{path.removeprefix(OBJECTS).partition('/')[0]}"))
        return {one["name"]: _type(one) for one in records_at(reply, "results")}

    def judge(self, call: Call, reply: Reply) -> HttpError | None:
        if reply.status == _ACCOUNT_IS_MOVING:
            return self.throttled(call, reply)
        error = super().judge(call, reply)
        if error and reply.get("policyName") == "DAILY":
            error.message += " Run again after midnight in the account's time zone."
            error.retryable = False
        interval = reply.headers.get("X-HubSpot-RateLimit-Interval-Milliseconds", "")
        if reply.headers.get("X-HubSpot-RateLimit-Remaining") == "0" and interval.isdecimal():
            self.limiter.pause(call, int(interval) / 1000)
        return error


def _type(definition: Record) -> str:
    # Ids are declared as numbers.
    is_id = definition["name"] == "hs_object_id" or definition.get("referencedObjectType")
    return "text" if is_id else _TYPES.get(definition["type"], "text")
