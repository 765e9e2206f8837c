"""Holds names against the account's own fields, since a CRM passes over an unknown one in silence."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from openetl_dagster.adapters.api import Download
from openetl_dagster.adapters.api.client import Client
from openetl_dagster.adapters.api.reading.paging import Record
from openetl_dagster.adapters.api.target import ApiTarget
from openetl_dagster.adapters.api.writing.rows import rfc_3339
from openetl_dagster.adapters.saas.crm import CrmConfig
from openetl_dagster.adapters.saas.declaring import tested_columns
from openetl_dagster.adapters.saas.source import SaasSource
from openetl_dagster.types.columns import require_column

CrmConfigT = TypeVar("CrmConfigT", bound=CrmConfig)


class CrmClient(Client[CrmConfigT], ABC):
    @abstractmethod
    def fields(self, path: str) -> dict[str, str]:
        """The type of each field of the records that an endpoint's path stands for."""


class CrmSource(SaasSource[CrmConfigT]):
    """An endpoint's declared columns are its usual ones. Their types come from the account."""

    client: CrmClient[CrmConfigT]

    def download(self, table: str) -> Download:
        download = super().download(table)
        offered = {"id": "text"} | self.client.fields(download.path)
        usual = [*download.columns, *(offered if self.config.all_fields else ())]
        names = [*download.key, *(self.connector.fields or filter(offered.__contains__, usual))]
        names += [*self._tested(), str(download.cursor)]
        found = [require_column(offered, name, f"The account's {table}") for name in names]
        return replace(download, columns={name: offered[name] for name in found})

    def _tested(self) -> Iterator[str]:
        """The columns that the engine looks at, whether or not it keeps them."""
        pipeline = self.connection.pipeline
        yield from tested_columns(self.connector)
        if pipeline and pipeline.partitions and pipeline.partitions.column:
            yield pipeline.partitions.column
        if self.cdc and self.cdc.soft_delete_column:
            yield self.cdc.soft_delete_column


class CrmTarget(ApiTarget[CrmConfigT]):
    client: CrmClient[CrmConfigT]

    @cached_property
    def fields(self) -> dict[str, str]:
        return self.client.fields(self.upload.path)

    def field(self, name: str) -> str:
        return name if name in self.fields else require_column(self.fields, name, f"The fields of {self.upload.id}")

    def spelled(self, row: Record) -> Record:
        """Names as the account has them. Only it can tell that a text is meant as a time."""
        named = {self.field(name): value for name, value in row.items()}
        return {name: rfc_3339(one) if self.fields[name] == "timestamptz" else one for name, one in named.items()}
