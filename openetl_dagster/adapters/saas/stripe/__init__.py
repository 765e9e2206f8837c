"""Stripe's payments API."""

from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Self

from openetl_dagster.adapters.api import ApiConfig, ApiKey, Download, Paging, Service, Upload, api_adapter
from openetl_dagster.adapters.api.config import Problems
from openetl_dagster.adapters.saas.declarations import frequent_sensor, typed
from openetl_dagster.config.filters import Filter, Group
from openetl_dagster.config.pipeline import Pipeline, SourceConnector
from openetl_dagster.core.adapter import Category

PAGING = Paging(type="cursor", send="starting_after", last="id", more="has_more", size="limit", max_size=100)
# `expand[]` turns a reference into an object, so it has no fixed type.
_TYPES = {"references": "", "decimal": "decimal(32,12)"}
_download = partial(Download, records="data", paging=PAGING, partition_column="created", reports_deletes=True)
_upload = partial(Upload, idempotency_header="Idempotency-Key", repeatable_for=timedelta(hours=23))


def _list(id_: str, description: str, params: dict[str, str] | None = None, **names: str) -> Download:
    """Each keyword is a type, with column names separated by spaces."""
    columns = {"id": "text", "created": "epoch_s"} | typed({_TYPES.get(kind, kind): names[kind] for kind in names})
    return _download(id_, description, f"/{id_}", columns=columns | {"metadata": "json"}, params=params or {})


_DOWNLOADS = (
    _list(
        "charges",
        "Charges.",
        references="customer payment_intent",
        text="status currency description failure_code",
        integer="amount amount_captured amount_refunded",
        boolean="paid refunded captured disputed",
    ),
    _list(
        "customers",
        "Customers.",
        text="name email phone description currency tax_exempt",
        json="address",
        integer="balance",
        boolean="delinquent",
    ),
    _list(
        "invoices",
        "Invoices, each with all its lines.",
        references="customer",
        text="number status currency invoice_pdf",
        integer="amount_due amount_paid amount_remaining subtotal total",
        epoch_s="due_date period_start period_end effective_at next_payment_attempt",
        json="lines",
    ),
    _list(
        "products",
        "Products, archived ones too.",
        references="default_price",
        text="name description",
        boolean="active",
        epoch_s="updated",
        json="images",
    ),
    _list(
        "subscriptions",
        "Subscriptions, cancelled ones too, each with all its items.",
        {"status": "all"},
        references="customer",
        text="status currency",
        boolean="cancel_at_period_end",
        epoch_s="start_date billing_cycle_anchor current_period_start current_period_end trial_start trial_end "
        "cancel_at canceled_at ended_at",
        json="items",
    ),
    _list("refunds", "Refunds.", references="charge payment_intent", text="status currency reason", integer="amount"),
    _list(
        "payment_intents",
        "Payment intents, without their `client_secret`.",
        references="customer latest_charge",
        text="status currency description",
        integer="amount amount_received",
        epoch_s="canceled_at",
    ),
    _list(
        "prices",
        "Prices, archived ones too.",
        references="product",
        text="type currency nickname lookup_key",
        boolean="active",
        integer="unit_amount",
        json="recurring",
        decimal="unit_amount_decimal",
    ),
)
TIMES = {name for one in _DOWNLOADS for name, kind in one.columns.items() if kind == "epoch_s"}


class StripeConfig(ApiConfig):
    service = Service(
        "https://api.stripe.com/v1",
        _DOWNLOADS,
        (
            _upload("create-customer", "Create customers.", "/customers"),
            _upload("create-invoice", "Create draft invoices.", "/invoices"),
            _upload("create-product", "Create products.", "/products", required=("name",)),
        ),
        # Without a version, each account's default version would decide the columns.
        headers={"Stripe-Version": "2025-02-24.acacia"},
        rates={"": 20},
        concurrency=4,
        client=f"{__name__}.client:StripeClient",
    )

    def take_filters(self, filters: tuple[Filter, ...]) -> tuple[Self, tuple[Filter, ...]]:
        return self, tuple(map(_with_times, filters))

    def source_problems(self, pipeline: Pipeline, source: SourceConnector, endpoint: str) -> Problems:
        cdc = pipeline.cdc
        if cdc and cdc.tracking_column:
            message = "no column tells when an object changed. Write cdc: {}, which follows events."
            yield ("cdc", "tracking_column"), message
        if cdc and (narrowing := [name for name in self.query_params if not name.startswith("expand")]):
            yield ("source", "config", "query_params"), f'events cannot be narrowed by "{narrowing[0]}". Use filters.'
        yield from frequent_sensor(pipeline, "5m", "Stripe allows an account only so many reads a month")


def _with_times(one: Filter) -> Filter:
    """A filter may give a time as Stripe does, in Unix seconds."""

    def moment(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(moment, value))
        is_seconds = str(value).isdecimal() and len(str(value)) <= 11
        return datetime.fromtimestamp(int(value), UTC).isoformat() if is_seconds else value

    if isinstance(one, Group):
        return one.model_copy(update={"filters": tuple(map(_with_times, one.filters))})
    return one.model_copy(update={"value": moment(one.value)}) if one.field in TIMES else one


ADAPTER = api_adapter(
    "stripe",
    "Stripe",
    Category.PAYMENTS,
    StripeConfig,
    {"api_key": ApiKey},
    source=f"{__name__}.source:StripeSource",
    target=f"{__name__}.target:StripeTarget",
)
