"""The `config` keys of the file adapter."""

import os
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from pydantic import Field

from openetl_dagster.config.base import Name
from openetl_dagster.core.adapter import AdapterConfig

Format = Literal["csv", "parquet"]
EXTENSIONS: dict[str, Format] = {".csv": "csv", ".parquet": "parquet", ".pq": "parquet"}
TABLE_PLACEHOLDER = "{table}"


class FileConfig(AdapterConfig):
    path: Name = Field(
        description="Reading: a file, a folder or a glob. Writing: a file, where `{table}` stands for the table's "
        "name, or a folder, which gets one file for each table."
    )
    format: Format | None = Field(None, description="By default the extension decides. A target folder gets Parquet.")
    table: Name | None = Field(None, description="The asset's name. By default it comes from the path.")
    delimiter: str | None = Field(None, min_length=1, max_length=1, description="CSV. Detected when reading.")

    def format_of(self, path: Path) -> Format | None:
        return self.format or EXTENSIONS.get(path.suffix.lower())

    def source_tables(self, endpoint: str) -> list[str]:
        if self.table:
            return [self.table]
        # "exports/orders_*.csv" is "orders", and "orders/*.csv" too.
        path = Path(self.path)
        for part in (path.stem, *reversed(path.parent.parts)):
            if name := part.split("*")[0].split("?")[0].rstrip("_-. "):
                return [name]
        return ["files"]

    def target_table(self, source_table: str) -> str:
        return self.table or source_table

    def target_path(self, directory: Path, table: str) -> Path:
        # A table's name must not lead out of the folder.
        name = "".join(quote(char, safe="") if char in '/\\%:*?"<>|' or char < " " else char for char in table)
        name = "%2E" + name[1:] if name.startswith(".") else name
        path = directory / Path(self.path.replace(TABLE_PLACEHOLDER, name)).expanduser()
        if TABLE_PLACEHOLDER not in self.path and (self.path.endswith(("/", os.sep)) or not path.suffix):
            path = path / f"{name}.{self.format or 'parquet'}"
        return path.resolve()

    def place(self, directory: Path, table: str) -> str:
        return os.path.relpath(self.target_path(directory, table), directory)
