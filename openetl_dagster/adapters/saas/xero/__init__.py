"""Xero's accounting API."""

from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from pydantic import Field

from openetl_dagster.adapters.api import ApiConfig, Download, OAuth, OAuthClient, Paging, Service, Upload, api_adapter
from openetl_dagster.adapters.saas.declaring import Findings, frequent_sensor, ignored_parameters, typed
from openetl_dagster.config.base import Duration, Name
from openetl_dagster.core.adapter import AdapterConfig, Category

if TYPE_CHECKING:
    from openetl_dagster.core.plan import Plan

UPDATED = "UpdatedDateUTC"
MODIFIED_AFTER = "Modified After"
_MONEY = "decimal(24,4)"
_PAGED = {
    "paging": Paging(type="page", size="pageSize", max_size=1000),
    "probe": {"order": f"{UPDATED} DESC", "page": 1, "pageSize": 5},
}
# Parameters by which a row can match today and not tomorrow.
PASSING = {"where", "searchterm", "statuses", "contactids", "invoicenumbers"}


def _list(kind: str, description: str, scope: str, columns: dict[str, str], **more: Any) -> Download:
    """`columns` has the names of each type."""
    more.setdefault("probe", {})
    return Download(
        f"{kind.lower()}s",
        description,
        f"/{kind}s",
        f"{kind}s",
        key=(f"{kind}ID",),
        columns={f"{kind}ID": "text", **typed(columns), UPDATED: "timestamptz"},
        cursor=UPDATED,
        stamps_on_time=True,
        scopes=(f"accounting.{scope}.read",),
        **more,
    )


def _create(kind: str, scope: str, required: tuple[str, ...], **params: Any) -> Upload:
    # Accounts go one at a time, and bare.
    is_batched = kind != "Account"
    return Upload(
        f"create-{kind.lower()}",
        f"Create {kind.lower()}s. Needs {', '.join(f'`{name}`' for name in required)}.",
        f"/{kind}s",
        # POST would overwrite a record that has the same number, code or name.
        "PUT",
        params | ({"summarizeErrors": False} if is_batched else {}),
        batch_size=50 if is_batched else None,
        wrap=f"{kind}s" if is_batched else "",
        required=required,
        idempotency_header="Idempotency-Key",
        repeatable_for=timedelta(minutes=5),
        scopes=(f"accounting.{scope}",),
    )


_DOWNLOADS = (
    _list(
        "Contact",
        "Customers and suppliers, archived ones too.",
        "contacts",
        {
            "text": "Name ContactStatus FirstName LastName EmailAddress ContactNumber AccountNumber MergedToContactID",
            "boolean": "IsCustomer IsSupplier",
            "json": "Addresses Phones Balances",
        },
        params={"includeArchived": True},
        **_PAGED,
    ),
    _list(
        "Invoice",
        "Sales invoices and bills, with their line items.",
        "invoices",
        {
            "text": "Type InvoiceNumber Reference Status CurrencyCode",
            "date": "Date DueDate FullyPaidOnDate",
            _MONEY: "SubTotal TotalTax Total TotalDiscount AmountDue AmountPaid AmountCredited",
            "decimal(28,10)": "CurrencyRate",
            "json": "Contact LineItems",
        },
        params={"unitdp": 4},
        partition_column="Date",
        **_PAGED,
    ),
    _list(
        "Item",
        "Products and services.",
        "settings",
        {
            "text": "Code Name Description",
            "boolean": "IsSold IsPurchased IsTrackedAsInventory",
            _MONEY: "TotalCostPool QuantityOnHand",
            "json": "SalesDetails PurchaseDetails",
        },
        params={"unitdp": 4},
    ),
    _list("Account", "The chart of accounts.", "settings", {"text": "Code Name Type Class Status TaxType Description"}),
)


class XeroConfig(ApiConfig):
    service = Service(
        "https://api.xero.com/api.xro/2.0",
        _DOWNLOADS,
        (
            _create("Contact", "contacts", ("Name",)),
            _create("Invoice", "invoices", ("Type", "Contact"), unitdp=4),
            _create("Item", "settings", ("Code",), unitdp=4),
            _create("Account", "settings", ("Name", "Type")),
        ),
        oauth=OAuth(
            "https://login.xero.com/identity/connect/authorize",
            "https://identity.xero.com/connect/token",
            ("offline_access",),
            basic=True,
        ),
        rates={"": 1},
        concurrency=5,
        client=f"{__name__}.client:XeroClient",
    )
    parameter_filters = ("includeArchived", "searchTerm", MODIFIED_AFTER)

    organisation_name: Name | None = Field(None, description="The organisation, as Xero names it.")
    tenant_id: Name | None = Field(None, description="Its id, in place of the name.")
    full_read_every: Duration = Field(
        timedelta(days=1), description="With `cdc`, how often all rows are read, for edits that Xero does not stamp."
    )


def _organisation_rules(config: AdapterConfig, role: str) -> Findings:
    assert isinstance(config, XeroConfig)
    if bool(config.organisation_name) == bool(config.tenant_id):
        yield (role, "config"), "set either organisation_name or tenant_id"


def _source_rules(plan: "Plan") -> Findings:
    config, cdc = plan.source.config, plan.pipeline.cdc
    assert isinstance(config, XeroConfig)
    yield from _organisation_rules(config, "source")
    for name, value in config.query_params.items():
        narrows = name.lower() in PASSING or (name == "includeArchived" and str(value).lower() == "false")
        if narrows and cdc and not cdc.include_deletes:
            yield ("cdc",), f'a row that stops matching "{name}" would stay. Filter a column, or set include_deletes.'
        if name.lower() in ("order", "page"):
            yield ("source", "config", "query_params"), f'"{name}" would make paging skip rows. Use sort and limit.'
        if name == MODIFIED_AFTER:
            try:
                datetime.fromisoformat(str(value))
            except ValueError:
                yield ("source", "filters"), f'expected "{name}" to be a time like 2026-03-01T12:00:00'
    if config.download(plan.source.table).paging is None:
        yield from ignored_parameters(plan, ["searchTerm"], (), "Filter a column with LIKE.")
    yield from frequent_sensor(plan, "15m", "Xero allows as few as 1,000 requests a day")


ADAPTER = api_adapter(
    "xero",
    "Xero",
    Category.ACCOUNTING,
    XeroConfig,
    {"oauth2": OAuthClient},
    source=f"{__name__}.source:XeroSource",
    repeats={"DateString": ("Date",), "DueDateString": ("DueDate",)},
    target=f"{__name__}.target:XeroTarget",
    source_rules=_source_rules,
    target_rules=lambda plan: _organisation_rules(plan.target.config, "target"),
)
