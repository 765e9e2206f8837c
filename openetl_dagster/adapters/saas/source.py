"""What the adapters' sources share."""

from collections.abc import Collection
from dataclasses import replace

from openetl_dagster.adapters.api.client import ApiConfigT
from openetl_dagster.adapters.api.source import ApiSource, Download
from openetl_dagster.core.source import TableSchema


class SaasSource(ApiSource[ApiConfigT]):
    # The filter parameters that a row can stop matching, in lower case.
    mutable_filters: Collection[str] = ()

    def download(self, table: str) -> Download:
        """A probe leaves out `mutable_filters`, or it would not notice that a row has stopped matching."""
        download = super().download(table)
        names = [name for name in (*download.params, *self.config.query_params) if name.lower() in self.mutable_filters]
        if download.probe is None:
            return download
        return replace(download, probe={**{name: download.params.get(name) for name in names}, **download.probe})

    def sampled_schema(self, table: str) -> TableSchema:
        """Each endpoint has its own way to find changes, so no other column can be a cursor."""
        return replace(super().sampled_schema(table), cursors=tuple(filter(None, [self.config.download(table).cursor])))
