"""Google Ads: reports and lists, by query."""

import re
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Annotated, Self

from pydantic import AfterValidator, Field

from openetl_dagster.adapters.api import ApiConfig, Download, OAuthClient, Paging, Service, api_adapter
from openetl_dagster.adapters.api.config import Problems
from openetl_dagster.adapters.saas.declarations import filter_and_sort_columns, frequent_sensor
from openetl_dagster.adapters.saas.google import OAUTH, scope
from openetl_dagster.adapters.saas.google_ads.gaql import CHANGES, DAY, FIELD, Gaql, condition, split_conditions
from openetl_dagster.config import secrets
from openetl_dagster.config.base import Names
from openetl_dagster.config.filters import Filter
from openetl_dagster.config.pipeline import Pipeline, SourceConnector
from openetl_dagster.core.adapter import Category

ROW_ID = "row_id"
CUSTOMERS = "accessible_customers"

_query = partial(
    Download,
    path="/customers/{customer_id}/googleAds:search",
    records="results",
    may_lack_records=True,
    method="POST",
    paging=Paging(type="cursor", read="nextPageToken", send="pageToken", in_body=True),
    key=(ROW_ID,),
    cursor=DAY,
    # Google credits a conversion to the day of its click, by default up to 30 days later.
    lookback=timedelta(days=30),
    scopes=scope("adwords"),
)
_DOWNLOADS = (
    _query("table_query", "The `fields` of a resource such as `campaign`.", needs=("table",)),
    _query("custom_query", "The rows of a query in GAQL.", needs=("custom_query",)),
    Download(
        CUSTOMERS,
        "The accounts that the user can reach directly.",
        "/customers:listAccessibleCustomers",
        "resourceNames",
        may_lack_records=True,
        key=("resource_name",),
        columns={"resource_name": "text", "id": "integer"},
        scopes=scope("adwords"),
    ),
)


def _account(text: str) -> str:
    # An unset variable gets its own error, and only when a run needs it.
    if "${" not in text and not re.fullmatch(r"[0-9]+", text := re.sub(r"[-\s]", "", text)):
        raise ValueError("expected an account's number, such as 123-456-7890")
    return text


def _token(text: str) -> str:
    if not (text := text.strip()).isascii() or not text.isprintable():
        raise ValueError("expected one line of plain ASCII characters")
    if text and "${" not in text:
        secrets.remember(text)
    return text


_Account = Annotated[str, AfterValidator(_account)]


class GoogleAdsConfig(ApiConfig):
    service = Service(
        "https://googleads.googleapis.com",
        _DOWNLOADS,
        oauth=OAUTH,
        ping=_DOWNLOADS[-1].path,
        client=f"{__name__}.client:GoogleAdsClient",
    )

    customer_id: _Account | None = Field(None, description="The account to read, with or without dashes.")
    login_customer_id: _Account | None = Field(None, description="The manager account through which it is reached.")
    developer_token: Annotated[str, AfterValidator(_token)] | None = Field(
        None, repr=False, description="Sent only if set. Google no longer issues them."
    )
    api_version: str = Field("v26", pattern=r"^v\d+$", description="Each version works for about a year.")
    table: str | None = Field(None, pattern=r"^[a-z][a-z0-9_]*$", description="The resource, and the asset's name.")
    custom_query: str | None = Field(None, description="A query in GAQL.")
    where: Names = Field((), description="Conditions in GAQL, such as `segments.date DURING LAST_MONTH`.")

    @property
    def root(self) -> str:
        root = super().root.rstrip("/")
        return root if re.search(r"/v\d+$", root) else f"{root}/{self.api_version}"

    def default_endpoint(self) -> str | None:
        return "custom_query" if self.custom_query else None

    def source_tables(self, endpoint: str) -> list[str]:
        self.check_download(super().download(endpoint))
        return [endpoint if endpoint == CUSTOMERS else self.table or endpoint]

    def download(self, table: str) -> Download:
        if table == CUSTOMERS:
            return super().download(table)
        changes = (time_field for name, time_field in CHANGES.items() if name in (self.custom_query or str(self.table)))
        return replace(super().download(self.default_endpoint() or "table_query"), cursor=next(changes, DAY))

    def take_filters(self, filters: tuple[Filter, ...]) -> tuple[Self, tuple[Filter, ...]]:
        """Google sums metrics over the matching rows, so filters must go into the query."""
        where = (*self.where, *filter(None, map(condition, filters)))
        return self.model_copy(update={"where": where}), tuple(one for one in filters if not condition(one))

    def added_fields(self, pipeline: Pipeline) -> tuple[str, ...]:
        is_query = pipeline.source.endpoint_id != (CUSTOMERS,)
        return (ROW_ID,) if is_query and pipeline.merges and not self.key else ()

    def query(self, endpoint: str, connector: SourceConnector) -> Gaql:
        """The query, with the fields that the engine filters and sorts by. Raises ValueError."""
        if endpoint == "custom_query":
            query = Gaql.parse(str(self.custom_query))
        else:
            query = Gaql(tuple(name for name in connector.fields if name != ROW_ID), str(self.table))
        if not query.fields:
            raise ValueError("table_query needs source.fields, such as [campaign.id, segments.date, metrics.clicks]")
        tested = filter_and_sort_columns(connector)
        for name in (*query.fields, *tested):
            if not FIELD.fullmatch(name):
                raise ValueError(f'"{name}" is no field of Google Ads. They are written like metrics.cost_micros')
            if name.startswith("segments.") and name not in query.fields:
                raise ValueError(f'to filter or sort by "{name}" in this way, select it too, which splits the rows')
        query = replace(query, fields=(*query.fields, *tested))
        query = query.narrowed(*(one for text in self.where for one in split_conditions(text)))
        query.without_days()
        return query

    def source_problems(self, pipeline: Pipeline, source: SourceConnector, endpoint: str) -> Problems:
        cdc = pipeline.cdc
        yield from frequent_sensor(pipeline, "15m", "each probe uses up a part of Google's daily quota")
        if endpoint == CUSTOMERS or "${" in str(self.custom_query):
            return
        try:
            query = self.query(endpoint, source)
        except ValueError as error:
            yield ("source",), str(error)
            return
        if pipeline.sensor and query.table == "click_view" and not query.time_field:
            yield ("sensor",), f"each probe of click_view would take a query for every day. Select {DAY}."
        if (cdc or pipeline.partitions) and query.limit:
            yield ("source", "config", "custom_query"), "with cdc or partitions, the rows beyond LIMIT would be lost"
        if (cdc or pipeline.partitions) and query.time_field and query.picks_own_days:
            advice = f"Bound {query.time_field} with >= or BETWEEN instead."
            yield ("source",), f"cdc and partitions choose the days. {advice}"
        if cdc and cdc.last_sync and not query.time_field:
            yield ("cdc", "last_sync"), f"without {DAY} among the fields, every sync reads all rows"
        if cdc and query.table not in CHANGES and (pipeline.target.mode == "append" or pipeline.target.shared):
            yield ("target",), "Google restates past days, and an append or shared target cannot replace them"
        if pipeline.partitions and pipeline.partitions.column == DAY and query.time_field != DAY:
            yield ("partitions",), f"select {DAY}, or set column"


ADAPTER = api_adapter(
    "google-ads",
    "Google Ads",
    Category.MARKETING,
    GoogleAdsConfig,
    {"oauth2": OAuthClient},
    source=f"{__name__}.source:GoogleAdsSource",
    aliases=("googleAds", "google_ads"),
    image="google",
)
