"""The HTTP layer. An adapter on it is a `Service`, which lists its endpoints as data, and a config model.

    class ShopConfig(ApiConfig):
        service = Service("https://api.shop.example", downloads=(Download("orders", "Orders.", "/orders"),))

    ADAPTER = api_adapter("shop", "Shop", Category.PAYMENTS, ShopConfig, {"api_key": ApiKey})

What data cannot say goes into a subclass, each named to `api_adapter` or the Service as "module:Class":

- `client.Client` sends one `Call`, with credentials, pacing and retries. Override `judge` and `explain` for a vendor's
  errors, and `headers` for its own.
- `source.ApiSource` fetches one `Download` to disk. Override `pages`, `call`, `row` or `probe`.
- `target.ApiTarget` sends rows to one `Upload`, once each. Override `prepare`, `call` or `failures`.
"""

from openetl_dagster.adapters.api.adapter import ApiAdapter, api_adapter
from openetl_dagster.adapters.api.auth.credentials import ApiKey, Login, OAuthClient
from openetl_dagster.adapters.api.config import ApiConfig
from openetl_dagster.adapters.api.service import Bounds, Download, KeyPlace, OAuth, Paging, Parent, Service, Upload

__all__ = [
    "ApiAdapter",
    "ApiConfig",
    "ApiKey",
    "Bounds",
    "Download",
    "KeyPlace",
    "Login",
    "OAuth",
    "OAuthClient",
    "Paging",
    "Parent",
    "Service",
    "Upload",
    "api_adapter",
]
