"""Gmail's errors."""

from openetl_dagster.adapters.api.client import Call, Client, HttpError, Reply
from openetl_dagster.adapters.saas.gmail import GmailConfig

_REASON = "error.errors.0.reason"


class GmailClient(Client[GmailConfig]):
    def judge(self, call: Call, reply: Reply) -> HttpError | None:
        if reply.status == 403 and reply.get(_REASON) in ("rateLimitExceeded", "userRateLimitExceeded"):
            return self.throttled(call, reply)
        return super().judge(call, reply)

    def explain(self, reply: Reply) -> str:
        said = super().explain(reply).rstrip(".")
        return f"{said}. Run `openetl auth` again" if reply.get(_REASON) == "insufficientPermissions" else said
