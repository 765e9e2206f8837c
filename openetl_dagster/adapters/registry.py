"""Finds adapters through the entry-point group that ours and other packages' share."""

from functools import cache
from importlib.metadata import EntryPoints, entry_points

from openetl_dagster.config.problems import suggest
from openetl_dagster.core.adapter import Adapter

GROUP = "openetl.adapters"


@cache
def _entries() -> EntryPoints:
    """Finding them reads a file of every installed package."""
    return entry_points(group=GROUP)


@cache
def all_adapters() -> dict[str, Adapter]:
    adapters = [entry.load() for entry in _entries()]
    return {adapter.id: adapter for adapter in sorted(adapters, key=lambda adapter: adapter.id)}


@cache
def _named(name: str) -> list[Adapter]:
    """A run need not load the declarations of adapters that it does not use."""
    return [adapter for entry in _entries().select(name=name) if (adapter := entry.load()).id == name]


def find_adapter(adapter_id: str) -> Adapter:
    for adapter in _named(adapter_id) or all_adapters().values():
        if adapter_id == adapter.id or adapter_id in adapter.aliases:
            return adapter
    raise ValueError(f'there is no adapter "{adapter_id}". {suggest(adapter_id, all_adapters())}')
