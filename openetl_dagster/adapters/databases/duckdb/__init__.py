"""DuckDB."""

import os
from pathlib import Path

from pydantic import Field

from openetl_dagster.adapters.databases.config import ENDPOINTS, SqlConfig
from openetl_dagster.config.base import Name
from openetl_dagster.config.pipeline import DEFAULT_WAREHOUSE
from openetl_dagster.core.adapter import Action, Adapter, Addresses, Capabilities, Category


class DuckConfig(SqlConfig):
    path: Name = Field(DEFAULT_WAREHOUSE, description="The database file. A target's is created if it is missing.")
    schema_: Name = Field("main", alias="schema", description="The schema. A target's is created if it is missing.")

    def file(self, directory: Path) -> Path:
        return (directory / Path(self.path).expanduser()).resolve()

    def place(self, directory: Path, table: str, action: Action) -> str:
        return f"{super().place(directory, table, action)} in {Path(self.path)}"

    def claim(self, directory: Path, table: str, action: Action) -> str:
        return f"{self.file(directory)}/{super().place(directory, table, action).encode().lower().decode()}"

    def local_files(self, directory: Path, table: str, action: Action) -> list[Path]:
        file = self.file(directory)
        # Nobody here can be writing a file in a folder that we cannot write to.
        return [file] if action == "upload" or (file.exists() and os.access(file.parent, os.W_OK)) else []


ADAPTER = Adapter(
    id="duckdb",
    name="DuckDB",
    type="database",
    category=Category.DATABASES,
    image="duckdb",
    config_model=DuckConfig,
    endpoints=ENDPOINTS,
    capabilities=Capabilities(pushdown=True, modes=("replace", "append", "upsert"), atomic=True),
    addresses=Addresses(schemes=("duckdb",), suffixes=(".duckdb", ".ddb")),
    source=f"{__name__}.endpoints:DuckSource",
    target=f"{__name__}.endpoints:DuckTarget",
)
