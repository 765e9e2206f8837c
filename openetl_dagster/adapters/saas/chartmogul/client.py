"""ChartMogul's errors, which come in several formats."""

from typing import Any

from openetl_dagster.adapters.api.client import Call, Client, HttpError, Reply
from openetl_dagster.adapters.saas.chartmogul import ChartMogulConfig


class ChartMogulClient(Client[ChartMogulConfig]):
    def judge(self, call: Call, reply: Reply) -> HttpError | None:
        if call.method == "GET" and reply.status in (200, 202, 204, 304) and reply.body is None:
            # ChartMogul always writes out an empty list, so an empty body is an error.
            return self.failure(call, reply, retryable=True, said="the reply is empty")
        return super().judge(call, reply)

    def explain(self, reply: Reply) -> str:
        return error_text(reply.get("invoices.0.errors") or reply.get("errors")) or super().explain(reply)


def error_text(errors: Any) -> str:
    if isinstance(errors, dict):
        return "; ".join(f"{name}: {said}" for name, one in errors.items() if (said := error_text(one)))
    return ", ".join(map(error_text, errors)) if isinstance(errors, list) else str(errors or "")
