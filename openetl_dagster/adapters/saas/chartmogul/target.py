"""Creates one record per request. An invoice can fail even if the status is 201."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from openetl_dagster.adapters.api.network.messages import dig
from openetl_dagster.adapters.api.target import ApiTarget, Record, Reply, UnknownOutcomeError
from openetl_dagster.adapters.saas.chartmogul import ChartMogulConfig
from openetl_dagster.adapters.saas.chartmogul.client import error_text
from openetl_dagster.types.errors import BadValueError

_ATTRIBUTE_TYPES = {bool: "Boolean", int: "Integer", float: "Decimal", Decimal: "Decimal"}


class ChartMogulTarget(ApiTarget[ChartMogulConfig]):
    @property
    def row_statuses(self) -> tuple[int, ...]:  # type: ignore[override]
        names_customer = self.upload.id == "create-invoice" and not self.config.customer_uuid
        return (400, 404, 422) if names_customer else (400, 422)

    def prepare(self, row: Record) -> Record:
        if self.config.customer_uuid and row.get("customer_uuid") not in (None, self.config.customer_uuid):
            raise BadValueError("customer_uuid", "names another customer than config.customer_uuid.")
        body = {name: value for name, value in super().prepare(row).items() if value is not None}
        # Custom attributes are read as a map, and written as a list.
        if isinstance(custom := dig(body, "attributes.custom"), dict):
            listed = [
                {"type": _ATTRIBUTE_TYPES.get(type(value), "String"), "key": key, "value": value}
                for key, value in custom.items()
                if value is not None
            ]
            body["attributes"] = body["attributes"] | {"custom": listed}
        return body

    def failures(self, reply: Reply, prepared: Sequence[Any]) -> Mapping[int, str] | None:
        if reply.status >= 400:
            return None
        prefix = "invoices.0." if self.upload.wrap else ""
        if said := error_text(reply.get(f"{prefix}errors")):
            return {0: said}
        if not reply.get(f"{prefix}uuid"):
            raise UnknownOutcomeError("ChartMogul's reply names no new record.")
        return {}
