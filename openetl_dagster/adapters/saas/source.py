"""What the adapters' sources share."""

from collections.abc import Collection
from dataclasses import replace

from openetl_dagster.adapters.api import Download
from openetl_dagster.adapters.api.client import ApiConfigT
from openetl_dagster.adapters.api.source import ApiSource
from openetl_dagster.core.source import TableSchema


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

    def sampled_schema(self, table: str) -> TableSchema:
        """Each endpoint has its own way to find changes, so no other column can be a cursor."""
        return replace(super().sampled_schema(table), cursors=tuple(filter(None, [self.config.download(table).cursor])))
