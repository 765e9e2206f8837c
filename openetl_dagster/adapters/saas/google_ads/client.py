"""The headers and errors of Google Ads."""

import re
from typing import Any

from openetl_dagster.adapters.api.client import Call, Client, HttpError, Reply
from openetl_dagster.adapters.api.network.messages import dig
from openetl_dagster.adapters.saas.google_ads import GoogleAdsConfig

_NEWER_VERSION = "Set config.api_version to one that Google still serves"
_ADVICE = {
    "USER_PERMISSION_DENIED": "To reach the account through a manager, set config.login_customer_id",
    "REQUESTED_METRICS_FOR_MANAGER": "The table customer_client lists the accounts to read instead",
    "UNSUPPORTED_VERSION": _NEWER_VERSION,
}


class GoogleAdsClient(Client[GoogleAdsConfig]):
    def headers(self, call: Call) -> dict[str, str]:
        own = {"developer-token": self.config.developer_token, "login-customer-id": self.config.login_customer_id}
        # An empty header is refused.
        return super().headers(call) | {name: value for name, value in own.items() if value}

    def judge(self, call: Call, reply: Reply) -> HttpError | None:
        for error in _errors(reply) if reply.status == 429 else ():
            if delay := re.fullmatch(r"(\d+(\.\d+)?)s", str(dig(error, "details.quotaErrorDetails.retryDelay"))):
                return self.throttled(call, reply, float(delay[1]))
        return super().judge(call, reply)

    def explain(self, reply: Reply) -> str:
        """Uses the error details, since the top-level message is the same for all causes."""
        said = []
        for error in _errors(reply):
            code = next(iter(error.get("errorCode", {}).values()), "")
            said += [f"{code}: {error.get('message', '')}", _ADVICE.get(code, "")]
        said = said or [super().explain(reply), _NEWER_VERSION * (reply.status == 404)]
        return ". ".join(text.rstrip(".") for text in said if text)


def _errors(reply: Reply) -> list[Any]:
    return [error for detail in reply.get("error.details") or () for error in detail.get("errors", ())]
