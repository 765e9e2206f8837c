"""HubSpot's CRM objects."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial

from pydantic import Field

from openetl_dagster.adapters.api import ApiKey, Download, OAuth, OAuthClient, Paging, Service, Upload, api_adapter
from openetl_dagster.adapters.api.config import Problems
from openetl_dagster.adapters.saas.crm import CrmConfig, sensor_rules
from openetl_dagster.config.base import Name
from openetl_dagster.config.pipeline import Pipeline, SourceConnector
from openetl_dagster.core.adapter import Category

# HubSpot supports each version for 18 months.
VERSION = "2026-09"
OBJECTS = f"/crm/objects/{VERSION}/"
_TICKET = "subject content hs_pipeline hs_pipeline_stage hs_ticket_category hs_ticket_priority"
# The object, its name in the singular, its usual properties, and its scope where reading and writing share one.
_KINDS = (
    ("contacts", "contact", "email firstname lastname", None),
    ("companies", "company", "name domain", None),
    ("deals", "deal", "dealname amount dealstage closedate", None),
    ("tickets", "ticket", _TICKET, "tickets"),
    ("products", "product", "name description price", "e-commerce"),
)
_PAGING = Paging(type="cursor", read="paging.next.after", send="after", size="limit", max_size=100)
_list = partial(Download, records="results", paging=_PAGING, stamps_on_time=True, partition_column="createdate")


def _download(name: str, usual: str, scope: str | None) -> Download:
    description = f"{name.capitalize()}, with a column for each property."
    columns = dict.fromkeys(["hs_object_id", *usual.split(), "createdate"], "text")
    cursor = "lastmodifieddate" if name == "contacts" else "hs_lastmodifieddate"
    scopes = (scope or f"crm.objects.{name}.read",)
    return _list(name, description, OBJECTS + name, columns=columns, cursor=cursor, scopes=scopes)


def _upload(name: str, singular: str, scope: str | None) -> Upload:
    description = f"Creates {name}, or with `match_on` updates those that exist."
    path = f"{OBJECTS}{name}/batch/create"
    scopes = (scope,) if scope else (f"crm.objects.{name}.read", f"crm.objects.{name}.write")
    return Upload(f"create-{singular}", description, path, batch_size=100, wrap="inputs", scopes=scopes)


class HubSpotConfig(CrmConfig):
    service = Service(
        "https://api.hubapi.com",
        downloads=tuple(_download(name, usual, scope) for name, _, usual, scope in _KINDS),
        uploads=tuple(_upload(name, singular, scope) for name, singular, _, scope in _KINDS),
        oauth=OAuth(
            "https://app.hubspot.com/oauth/authorize",
            "https://api.hubapi.com/oauth/2026-03/token",
            scopes=("oauth",),
            pkce=False,
        ),
        # Just under the lowest plan's 100 in 10 seconds, and its 5 searches a second.
        rates={"": 9, "search": 4},
        concurrency=4,
        client=f"{__name__}.client:HubSpotClient",
    )

    match_on: Name | None = Field(
        None, description="For uploads: `email`, or a unique property. A record that has the row's value is updated."
    )

    def key_of(self, table: str, fields: Sequence[str]) -> tuple[str, ...]:
        return self.key or (("hs_object_id",) if "hs_object_id" in fields and "id" not in fields else ("id",))

    def upload(self, endpoint: str) -> Upload:
        upload = super().upload(endpoint)
        if not self.match_on:
            return upload
        path = upload.path.removesuffix("create") + "upsert"
        return replace(upload, path=path, sends_changes=True, repeatable_for=timedelta.max)

    def source_problems(self, pipeline: Pipeline, source: SourceConnector, endpoint: str) -> Problems:
        reads_all = not pipeline.cdc or pipeline.cdc.include_deletes
        yield from sensor_rules(pipeline, "1h" if reads_all else "30s", reads_all=reads_all)
        if str(self.query_params.get("archived")).lower() == "true":
            yield ("source", "config", "query_params"), "archived records cannot be searched. Use cdc.include_deletes."


ADAPTER = api_adapter(
    "hubspot",
    "HubSpot",
    Category.CRM,
    HubSpotConfig,
    {"oauth2": OAuthClient, "api_key": ApiKey},
    source=f"{__name__}.source:HubSpotSource",
    repeats={
        "hs_full_name_or_email": ("firstname", "lastname", "email"),
        "hs_email_domain": ("email",),
        "hs_calculated_phone_number": ("phone",),
        "hs_searchable_calculated_phone_number": ("phone",),
        "hs_searchable_calculated_international_phone_number": ("phone",),
        "hs_searchable_calculated_international_mobile_number": ("mobilephone",),
        "hs_calculated_mobile_number": ("mobilephone",),
        "hs_searchable_calculated_mobile_number": ("mobilephone",),
    },
    target=f"{__name__}.target:HubSpotTarget",
)
