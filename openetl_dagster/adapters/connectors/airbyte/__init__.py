"""Any Airbyte source."""

from openetl_dagster.adapters.connectors.config import connector_adapter

ADAPTER = connector_adapter(
    id="airbyte", name="Airbyte source", image="airbyte", source=f"{__name__}.source:AirbyteSource"
)
