"""Any Airbyte source."""

from openetl_dagster.adapters.connectors.config import ConnectorConfig, connector_adapter

ADAPTER = connector_adapter(
    id="airbyte",
    name="Airbyte source",
    image="airbyte",
    config_model=ConnectorConfig,
    source=f"{__name__}.source:AirbyteSource",
)
