"""Subscriptions are listed only customer by customer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from openetl_dagster.adapters.api.source import Call, Download, Fetch, Records, Span
from openetl_dagster.adapters.saas.chartmogul import PARAMETERS, ChartMogulConfig
from openetl_dagster.adapters.saas.source import SaasSource


class ChartMogulSource(SaasSource[ChartMogulConfig]):
    def parents(self, fetch: Fetch) -> Records:
        if self.config.customer_uuid:
            yield [{"uuid": self.config.customer_uuid}]
            return
        params = {name: self.config.query_params.get(name) for name in PARAMETERS["subscriptions"]}
        yield from self.listing(replace(self.download("customers"), params=params), Span())

    def call(self, download: Download, span: Span, parent: Mapping[str, Any]) -> Call:
        call = super().call(download, span, parent)
        if not parent or self.config.customer_uuid:
            return call
        params = {name: value for name, value in call.params.items() if name not in PARAMETERS["subscriptions"]}
        # The customer may have been deleted or merged since it was listed.
        return replace(call, params=params, accept=(404,))
