"""ChartMogul's several shapes of error."""

from typing import Any

from openetl_dagster.adapters.api.client import Client, HttpError
from openetl_dagster.adapters.api.network.messages import Call, Reply
from openetl_dagster.adapters.saas.chartmogul import ChartMogulConfig


class ChartMogulClient(Client[ChartMogulConfig]):
    def judge(self, call: Call, reply: Reply) -> HttpError | None:
        if call.method == "GET" and reply.status in (200, 202, 204, 304) and reply.body is None:
            # An empty list is always written out, so this must not pass for one.
            return self.failure(call, reply, retryable=True, said="the reply is empty")
        return super().judge(call, reply)

    def explain(self, reply: Reply) -> str:
        return complaints(reply.get("invoices.0.errors") or reply.get("errors")) or super().explain(reply)


def complaints(errors: Any) -> str:
    if isinstance(errors, dict):
        return "; ".join(f"{name}: {said}" for name, one in errors.items() if (said := complaints(one)))
    return ", ".join(map(complaints, errors)) if isinstance(errors, list) else str(errors or "")
