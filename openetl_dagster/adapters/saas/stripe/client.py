"""Stripe says itself which failures are worth another try."""

from openetl_dagster.adapters.api.client import Call, Client, HttpError, Reply
from openetl_dagster.adapters.saas.stripe import StripeConfig


class StripeClient(Client[StripeConfig]):
    def judge(self, call: Call, reply: Reply) -> HttpError | None:
        advice = reply.headers.get("Stripe-Should-Retry")
        if reply.status >= 400 and reply.status != 429 and (advice == "true" or reply.status == 409):
            return self.failure(call, reply, retryable=advice != "false")
        if (error := super().judge(call, reply)) and advice == "false":
            error.retryable = False
        return error
