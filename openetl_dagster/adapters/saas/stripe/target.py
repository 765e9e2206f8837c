"""Creates one object per request. Stripe takes it as a form."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from openetl_dagster.adapters.api.target import ApiTarget, Call, Record, Reply, UnknownOutcomeError
from openetl_dagster.adapters.saas.stripe import TIMES, StripeConfig
from openetl_dagster.types.errors import BadValueError

_SET_BY_STRIPE = ("object", "created", "updated", "livemode")


class StripeTarget(ApiTarget[StripeConfig]):
    row_statuses = (400, 402)
    created_id_path = "id"

    def prepare(self, row: Record) -> dict[str, str]:
        form: dict[str, str] = {}
        for name, value in super().prepare(row).items():
            if name not in _SET_BY_STRIPE:
                form.update(_fields(name, name, _seconds(name, value) if name in TIMES else value))
        return form

    def call(self, path: str, prepared: Sequence[Any]) -> Call:
        return Call(path, self.config.query_params, "POST", form=prepared[0])

    def failures(self, reply: Reply, prepared: Sequence[Any]) -> Mapping[int, str] | None:
        if reply.get("error.type") == "idempotency_error":
            raise UnknownOutcomeError(self.client.explain(reply))
        return super().failures(reply, prepared)

    def destination(self) -> Any:
        """Rows that went to a sandbox, or to one connected account, have not reached another."""
        account = next((value for name, value in self.config.headers.items() if name.lower() == "stripe-account"), None)
        return ["_test_" in self.connection.credentials.api_key, account]

    def check(self, table: str) -> None:
        # A restricted key may read only what it may write.
        self.client.send(Call(self.upload.path, {"limit": 1}))


def _fields(column: str, name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if set(str(key)) & set("[]"):
                raise BadValueError(column, "has a key with a square bracket, which Stripe would read as nesting.")
            yield from _fields(column, f"{name}[{key}]", item)
    elif isinstance(value, float | Decimal):
        # A whole amount must be sent without a fraction, even from a column of floats or decimals.
        yield name, str(int(value)) if value == int(value) else format(Decimal(str(value)), "f")
    elif value is not None:
        yield name, str(value).lower() if isinstance(value, bool) else str(value)


def _seconds(name: str, value: Any) -> Any:
    if not isinstance(value, str) or value.isdecimal() or not value:
        return value
    try:
        moment = datetime.fromisoformat(value)
    except ValueError:
        raise BadValueError(name, "needs a date, a time or Unix seconds.") from None
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
