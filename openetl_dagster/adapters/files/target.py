"""Files as a target."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from openetl_dagster.adapters.files.config import FileConfig
from openetl_dagster.adapters.files.shelf import LocalShelf, Shelf
from openetl_dagster.adapters.files.writing.manifest import ManifestStore
from openetl_dagster.adapters.files.writing.parts import tidy
from openetl_dagster.adapters.files.writing.stage import FileStage
from openetl_dagster.adapters.files.writing.table import StoredTable, WrittenFiles
from openetl_dagster.core.load import Load
from openetl_dagster.core.target import Stage, TableStatus, Target


class FileTarget(Target[FileConfig]):
    def shelf(self, table: str) -> Shelf:
        return LocalShelf(self.config.target_path(self.connection.directory, table))

    def stored(self, table: str) -> StoredTable:
        return StoredTable(self.config, self.shelf(table))

    def address(self, table: str) -> str:
        return self.shelf(table).label

    def try_lock(self, table: str) -> bool:
        """The engine has locked the file. What a killed run left goes, even if this run finds nothing to load."""
        shelf = self.shelf(table)
        if any(shelf.scratch.glob("work")) or any(shelf.scratch.glob(".*.tmp")):
            tidy(shelf, may_have_notes=True)
        return True

    def inspect(self, tables: Sequence[str]) -> dict[str, TableStatus]:
        return {table: self.status(table) for table in tables}

    def state_store(self, table: str) -> ManifestStore:
        return ManifestStore(self.shelf(table))

    def status(self, table: str) -> TableStatus:
        stored = self.stored(table)

        def columns() -> Iterable[pa.Field]:
            stored.check_rewritable(keeps_rows=True)
            return list(stored.schema()) if stored.exists else []

        states = stored.manifest.states if stored.is_ours else {}
        lost = stored.lost_columns()
        return TableStatus(stored.exists, states, not stored.is_whole, columns, forgets_types=True, lost_columns=lost)

    def stage(self, load: Load) -> Stage:
        return FileStage(self.stored(load.table), load)

    def reader(self) -> WrittenFiles:
        return WrittenFiles(self.connection, self.stored)
