"""The rows at one point of a flow, and where each column comes from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from openetl_dagster.config.problems import suggest
from openetl_dagster.transforms.polars_types import type_label
from openetl_dagster.types.errors import invalid_config

# Input columns, each as the input's name and the column's name.
Origins = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class Pivot:
    """The columns that an `unfold` makes. Their names depend on the data."""

    dtype: pl.DataType
    origins: Origins
    # These are row values, so errors must not show them. Empty means that there were no rows, so any name may exist.
    names: tuple[str, ...]


@dataclass(frozen=True)
class Table:
    frame: pl.LazyFrame
    origins: Mapping[str, Origins]
    pivot: Pivot | None = None

    @cached_property
    def schema(self) -> pl.Schema:
        return self.frame.collect_schema()

    @property
    def types(self) -> dict[str, str]:
        return {name: type_label(dtype) for name, dtype in self.schema.items()}

    def having(self, names: Iterable[str]) -> "Table":
        """Raises if a column is missing. One that `unfold` could have made is added as NULL."""
        table = self
        for name in (name for name in dict.fromkeys(names) if name not in self.schema):
            if not self.pivot or self.pivot.names:
                hint = " If unfold has no rows for it this time, list it in that step's `keys`." if self.pivot else ""
                known = [one for one in self.schema if not self.pivot or one not in self.pivot.names]
                raise invalid_config(f'there is no column "{name}". {suggest(name, known)}{hint}')
            frame = table.frame.with_columns(pl.lit(None, self.pivot.dtype).alias(name))
            table = replace(table, frame=frame, origins={**table.origins, name: self.pivot.origins})
        return table

    def made_of(self, names: Iterable[str]) -> Origins:
        return frozenset().union(*(self.origins[name] for name in names))


def check_unique_names(names: Iterable[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise invalid_config(f'two columns would be named "{name}". Give one of them another name.')
        seen.add(name)
