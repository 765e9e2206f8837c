"""A pipeline as the user writes it."""

from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from openetl_dagster.config.base import Duration, Model, Name, Names
from openetl_dagster.config.filters import Filter, SortKey
from openetl_dagster.config.timing import Cdc, Checks, Partitions, Schedule, Sensor

Mode = Literal["replace", "append", "upsert"]
DEFAULT_WAREHOUSE = "warehouse.duckdb"


def _plain_id(value: str) -> str:
    if not (value.isascii() and value.replace("-", "").replace("_", "").isalnum()):
        raise ValueError('an id holds only the letters A to Z, digits, "_" and "-", since it names Dagster objects')
    return value


class Connector(Model):
    id: str | None = Field(None, description="A label for your own use.")
    adapter_id: Name = Field(description="The adapter; see `openetl adapters list`.")
    endpoint_id: Names = Field(
        (), description='Optional where obvious. On a source, a list or `"*"` gives one asset each.'
    )
    credential_id: Name | None = Field(None, description="An entry of the vault.")
    config: dict[str, Any] = Field(default_factory=dict, description="The adapter's own keys.")
    fields: Names = Field((), description="The columns to keep, in this order. Empty means all.")
    timeout: Duration = Field(timedelta(seconds=30), description="For one connection attempt, never a whole read.")


class SourceConnector(Connector):
    filters: tuple[Filter, ...] = Field((), description="Conditions and groups that a row must all meet.")
    sort: tuple[SortKey, ...] = Field((), description="The order in which rows are read.")
    limit: int | None = Field(None, ge=0, lt=2**63, description="Read at most this many rows.")


class Upsert(Model):
    keys: Names = Field((), description="The columns that identify a row. Empty means the source's primary key.")
    update_fields: Names | None = Field(None, description="The columns that a known key updates. Empty means all.")
    on_conflict: Literal["update", "ignore", "error"] = Field("update", description="What a known key does.")


class TargetConnector(Connector):
    adapter_id: Name = Field("duckdb", description="The adapter; see `openetl adapters list`.")
    mode: Mode | None = Field(None, description="How rows are written; see [write modes](write-modes.md).")
    upsert: Upsert | None = Field(None, description="Merge settings. Giving them selects `upsert`.")
    shared: bool = Field(False, description="Let other pipelines that say the same write this table too.")

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.upsert and self.mode not in (None, "upsert"):
            raise ValueError(f"upsert settings have no effect with mode: {self.mode}; remove one of them")
        if len(self.endpoint_id) > 1:
            raise ValueError("a target has one endpoint")
        return self


class ErrorHandling(Model):
    max_retries: int = Field(3, ge=0, le=1000, description="Further tries after an error that may pass.")
    retry_interval: Duration = Field(timedelta(seconds=1), description="The first wait. It doubles, with jitter.")
    max_backoff: Duration = Field(timedelta(seconds=30), description="The longest wait.")


class Streaming(Model):
    chunk_size: int = Field(65536, ge=1, le=10_000_000, description="The most rows in one batch.")
    passthrough: bool = Field(True, description="Let rows that nothing touches cross undecoded.")


class Checkpoints(Model):
    enabled: bool = Field(True, description="Stage a long load in parts, so that it can resume.")
    every: int = Field(1_000_000, ge=1, description="About this many rows make a part. A shorter load has none.")
    storage: Literal["target", "file", "redis", "memory"] = Field(
        "target", description="Where the list of parts is kept."
    )
    path: Name = Field(".openetl/checkpoints", description="The folder, for `file`.")
    url: Name = Field("redis://localhost:6379/0", repr=False, description="The server, for `redis`.")


class Pipeline(Model):
    id: Annotated[Name, AfterValidator(_plain_id)] = Field(description="Names the assets' group and the job.")
    description: str | None = Field(None, description="Shown in the Dagster UI.")
    source: SourceConnector = Field(description="Where rows come from.")
    target: Annotated[TargetConnector, BeforeValidator(lambda value: value or {})] = Field(
        default_factory=TargetConnector, description=f"Where they go. The default is `{DEFAULT_WAREHOUSE}`."
    )
    cdc: Cdc | None = Field(None, description="Read only what changed; see [incremental sync](incremental.md).")
    partitions: Partitions | None = Field(None, description="Time windows, for backfills and file folders.")
    schedule: Schedule | None = Field(None, description="Sync at set times; see [automation](automation.md).")
    sensor: Sensor | None = Field(None, description="Sync when the source has changed.")
    checks: Checks = Field(default_factory=Checks, description="Asset checks.")
    checkpoint: Checkpoints = Field(default_factory=Checkpoints, description="Resuming long loads.")
    schema_changes: Literal["evolve", "freeze"] = Field("evolve", description="What a changed source column does.")
    error_handling: ErrorHandling = Field(default_factory=ErrorHandling, description="Retries.")
    streaming: Streaming = Field(default_factory=Streaming, description="How rows move.")
    overrides: dict[str, dict[str, Any]] = Field(
        default_factory=dict, description="Pipeline keys for single tables or endpoints, by name."
    )
