"""Where a table's files are."""

import os
from pathlib import Path

from openetl_dagster.adapters.files.config import COMPRESSIONS, FileConfig, Format
from openetl_dagster.core.adapter import Action


class PlacedFileConfig(FileConfig):
    def target_table(self, source_table: str) -> str:
        table = self.table or source_table
        self.target_format(self.target_path(Path(), table))
        return table

    def target_format(self, path: Path) -> Format:
        suffixes = [suffix.lower() for suffix in path.suffixes]
        compressed = bool(suffixes) and suffixes[-1] in COMPRESSIONS
        inner = path.with_suffix("") if compressed else path
        format_ = self.format_of(inner) or ("csv" if inner.suffix.lower() == ".tsv" else None)
        if format_ is None or "*" in self.path:
            raise ValueError(
                "a target's path is a folder, or a file that ends in .csv, .tsv or .parquet; or set format"
            )
        if compressed and format_ == "parquet":
            raise ValueError(f"Parquet compresses itself, so leave {path.suffix} out of the path")
        return format_

    def place(self, directory: Path, table: str, action: Action) -> str:
        if action == "download":
            return self.path
        path = self.target_path(directory, table)
        return os.path.relpath(path, directory) if path.is_relative_to(directory) else str(path)

    def claim(self, directory: Path, table: str, action: Action) -> str:
        return str(self.target_path(directory, table) if action == "upload" else (directory / self.path).resolve())

    def local_files(self, directory: Path, table: str, action: Action) -> list[Path]:
        return [self.target_path(directory, table)] if action == "upload" else []
