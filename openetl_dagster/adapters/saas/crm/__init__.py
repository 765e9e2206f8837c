"""What the CRM adapters share: each account has its own fields, and a daily quota of requests."""

from pydantic import Field

from openetl_dagster.adapters.api import ApiConfig
from openetl_dagster.adapters.api.config import Problems
from openetl_dagster.adapters.saas.declarations import frequent_sensor
from openetl_dagster.config.pipeline import Pipeline

# Exact for money, and wide enough for most else that a CRM calls a number.
NUMBER = "decimal(38,9)"


class CrmConfig(ApiConfig):
    all_fields: bool = Field(False, description="Without `fields`, read all of the account's, and not the usual few.")


def sensor_rules(pipeline: Pipeline, least: str, *, reads_all: bool) -> Problems:
    cause = "each change starts a read of all records, which" if reads_all else "probing so often"
    return frequent_sensor(pipeline, least, f"{cause} could use up the account's daily requests")
