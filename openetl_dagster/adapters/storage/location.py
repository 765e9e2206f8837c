"""Where a file target keeps a table. The layout is the same in every store."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from openetl_dagster.formats.options import COMPRESSIONS
from openetl_dagster.runtime.lease import Lease
from openetl_dagster.runtime.locks import wait_for
from openetl_dagster.runtime.observer import Observer


class TablePaths:
    """A table is one file, `orders.parquet`, or a file for each partition, `orders/day=2026-03-01/data.parquet`."""

    def __init__(self, path: str) -> None:
        file = PurePosixPath(path)
        # `root` is the folder that holds the table. Like the other folders here, it includes its final slash.
        self.path, self.root = path, path.removesuffix(file.name)
        self.extension = "".join(file.suffixes[-2 if file.suffix.lower() in COMPRESSIONS else -1 :])
        self.partition_folder = f"{path.removesuffix(self.extension)}/"
        self.hidden_folder = f"{self.root}.{file.name}.openetl/"
        self.manifest = f"{self.hidden_folder}manifest.json"
        self._partition = re.compile(f"{re.escape(self.partition_folder)}[^/]*=[^/]*/data{re.escape(self.extension)}")

    def name_of(self, partition: str) -> str:
        """The path from `root` to the file of a partition, or with "" to the table's only file."""
        path = f"{self.partition_folder}{partition}/data{self.extension}" if partition else self.path
        return path.removeprefix(self.root)

    def includes(self, path: str) -> bool:
        return path == self.path or self._partition.fullmatch(path) is not None


class TableLocation(TablePaths):
    """A table in one store. A local table has no lease, since the engine locks local files."""

    def __init__(self, path: str, label: str, scratch: Path, lease: Lease | None = None) -> None:
        super().__init__(path)
        self.label, self.lease = label, lease
        # The folder on this machine where rows wait. What is in `work` lasts for only one load.
        self.scratch, self.work = scratch, scratch / "work"

    @property
    def holds_lease(self) -> bool:
        return self.lease is not None and self.lease.is_held

    def wait_for_lease(self) -> None:
        if self.lease:
            wait_for(self.lease.try_acquire, self.label, Observer())

    def renew_lease(self) -> None:
        """Call this before replacing or deleting anything, which after a stall could be another run's."""
        if self.lease:
            self.lease.renew()


def manifests_of(paths: Iterable[str]) -> set[str]:
    """For the paths that are named like a file target's partitions: where the manifests of their tables would be."""
    found = (re.fullmatch(r"((?:.*/)?[^/]+)/[^/]*_(?:hour|day|week|month)=[^/]*/data(\.[^/]+)", one) for one in paths)
    return {TablePaths(table).manifest for table in {one[1] + one[2] for one in found if one}}
