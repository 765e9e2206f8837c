"""Any JSON API, described in the pipeline itself."""

from openetl_dagster.adapters.api import ApiKey, Login, OAuthClient, api_adapter
from openetl_dagster.adapters.http.config import HttpConfig
from openetl_dagster.adapters.http.rules import source_rules, target_rules
from openetl_dagster.core.adapter import Category

ADAPTER = api_adapter(
    "http",
    "HTTP",
    Category.DEVELOPER,
    HttpConfig,
    {"api_key": ApiKey, "basic": Login, "oauth2": OAuthClient},
    source=f"{__name__}.source:HttpSource",
    target=f"{__name__}.target:HttpTarget",
    source_rules=source_rules,
    target_rules=target_rules,
    credential_required=False,
    aliases=("rest",),
    image="json",
)
