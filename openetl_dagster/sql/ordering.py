"""The order in which tables can be loaded into a schema that has the same foreign keys."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from typing import Any


def parents_first(tables: list[str], references: Iterable[tuple[Any, ...]]) -> list[str]:
    """Each reference is a table and one that it points at, which may be spelled in another case."""
    spelled = {name.lower(): name for name in tables} | {name: name for name in tables}
    parents: dict[str, list[str]] = {name: [] for name in tables}
    for child, written in sorted(set(references)):
        if child in parents and (parent := spelled.get(written) or spelled.get(written.lower())):
            parents[child].append(parent)
    while True:
        try:
            return list(TopologicalSorter(parents).static_order())
        except CycleError as error:
            # No order suits a cycle, so one of its references is left out.
            parent, child, *_ = error.args[1]
            parents[child].remove(parent)
