"""The settings that `validate` refuses, since they would have no effect."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from openetl_dagster.adapters.api.config import variables_in
from openetl_dagster.adapters.http.config import HttpConfig
from openetl_dagster.config.problems import KeyPath, suggest

if TYPE_CHECKING:
    from openetl_dagster.core.plan import Plan

_FOR_SENDING = ("batch_size", "idempotency_header", "idempotency_window", "results")
_FOR_READING = ("body", "records_optional", "paging", "types", "incremental", "parent", "endpoints")


def source_rules(plan: "Plan") -> Iterator[tuple[KeyPath, str]]:
    config, where = plan.source.config, ("source", "config")
    assert isinstance(config, HttpConfig)
    for name in _given(config, _FOR_SENDING):
        yield (*where, name), "has no effect on a source. Remove it."
    one = config.endpoint(plan.source.table)
    if one.paging and one.paging.max_size and not one.paging.size:
        yield where, "paging.max_size has no effect without paging.size, the parameter that takes it"
    is_sent = any((paging := config.endpoint(name).paging) and paging.size for name in config.source_tables("get"))
    if plan.source.connector.pagination.items_per_page and not is_sent:
        yield ("source", "pagination"), "items_per_page has no effect without config.paging.size"
    if one.incremental and one.incremental.start and not one.incremental.since:
        yield where, "incremental.start has no effect without incremental.since, the parameter that takes it"
    if one.parent:
        used = variables_in([one.url, one.query_params, one.body])
        for value in one.query_params.values():
            if (found := re.fullmatch(r"\{(\w+)\}", str(value))) and found[1] not in one.parent.fields:
                yield where, f'parent.fields has no "{found[1]}". {suggest(found[1], one.parent.fields)}'
        if one.parent.fields.keys().isdisjoint(used):
            name = next(iter(one.parent.fields))
            yield where, f"each parent would give the same request. Put {{{name}}} in url, query_params or body."


def target_rules(plan: "Plan") -> Iterator[tuple[KeyPath, str]]:
    config, where = plan.target.config, ("target", "config")
    assert isinstance(config, HttpConfig)
    for name in _given(config, _FOR_READING):
        yield (*where, name), "has no effect on a target. Remove it."
    if _given(config, ("idempotency_window",)) and not config.idempotency_header:
        yield (*where, "idempotency_window"), "has no effect without idempotency_header"


def _given(config: HttpConfig, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name in config.model_fields_set and getattr(config, name) not in (None, {})]
