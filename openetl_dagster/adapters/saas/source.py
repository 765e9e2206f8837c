"""What the adapters' sources share."""

from collections.abc import Collection
from dataclasses import replace

from openetl_dagster.adapters.api import Download
from openetl_dagster.adapters.api.client import ApiConfigT
from openetl_dagster.adapters.api.source import ApiSource


class SaasSource(ApiSource[ApiConfigT]):
    # In lower case, the parameters that a row can stop matching.
    passing: Collection[str] = ()

    def download(self, table: str) -> Download:
        """A probe goes without those parameters, or it would not see such a row go."""
        download = super().download(table)
        names = [name for name in (*download.params, *self.config.query_params) if name.lower() in self.passing]
        if download.probe is None:
            return download
        return replace(download, probe={**{name: download.params.get(name) for name in names}, **download.probe})

    def may_track(self, table: str, column: str) -> bool:
        """Each endpoint has its own way to find changes."""
        return column == self.config.download(table).cursor
