"""X's errors. A rate limit is retried, and a spending cap is not."""

from openetl_dagster.adapters.api.client import Call, Client, HttpError, Reply
from openetl_dagster.adapters.saas.twitter import TwitterConfig

_DAILY_LIMITS = ("x-user-limit-24hour", "x-app-limit-24hour")


class TwitterClient(Client[TwitterConfig]):
    def judge(self, call: Call, reply: Reply) -> HttpError | None:
        if reply.status == 402 or str(reply.get("type")).endswith("usage-capped"):
            said = f"{self.explain(reply).rstrip('.')}. Add credits or raise the cap in X's developer console"
            return self.failure(call, reply, said=said)
        if reply.status == 429:
            spent = [name for name in _DAILY_LIMITS if reply.headers.get(f"{name}-remaining") == "0"]
            waits = [float(reply.headers.get(f"{name}-reset", 0)) - reply.time for name in spent]
            return self.throttled(call, reply, max(waits, default=None))
        return super().judge(call, reply)

    def explain(self, reply: Reply) -> str:
        return super().explain(reply) or str(reply.get("errors.0.detail") or "")
