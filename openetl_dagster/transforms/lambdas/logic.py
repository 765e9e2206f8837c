"""Branches, truth, comparison and membership."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from openetl_dagster.transforms.lambdas import numbers
from openetl_dagster.transforms.lambdas.dtypes import BOOL, INT, NUMBERS, TEXT, TEXT_LIST
from openetl_dagster.transforms.lambdas.values import Kernel, Node, RowContext, Value, any_of, apply, constant, exact

Comparison = Callable[[Any, Any], Any]


def choose(condition: Node, chosen: Node, otherwise: Node) -> Node:
    """`condition` is a boolean that is never None."""
    types = tuple(dict.fromkeys(chosen.types + otherwise.types))

    def compute(rows: RowContext) -> Value:
        mask = condition(rows)[BOOL]
        yes, no = chosen(rows.where(mask)), otherwise(rows.where(~mask))
        nulls = {type_: pl.Series([None], dtype=type_) for type_ in types}
        return {type_: yes.get(type_, null).zip_with(mask, no.get(type_, null)) for type_, null in nulls.items()}

    return Node(types, compute)


def is_none(node: Node) -> Node:
    def compute(rows: RowContext) -> Value:
        present = any_of(values.is_not_null() for values in node(rows).values())
        return {BOOL: rows.repeat(True, BOOL) if present is None else ~present}

    return Node((BOOL,), compute)


def if_none(node: Node, substitute: Node) -> Node:
    return choose(is_none(node), substitute, node)


def truth(node: Node) -> Node:
    def overloads(type_: pl.DataType) -> Kernel:
        if type_ in NUMBERS:
            return Kernel(BOOL, bool, exact(lambda a: a if type_ == BOOL else a != 0))
        if type_ == TEXT:
            return Kernel(BOOL, bool, exact(lambda a: a != ""))
        return Kernel(BOOL, bool)

    return _some([apply(overloads, [node], "")])


def negation(node: Node) -> Node:
    condition = truth(node)
    return Node((BOOL,), lambda rows: {BOOL: ~condition(rows)[BOOL]})


def _some(conditions: Sequence[Node]) -> Node:
    """Whether any condition is True. None counts as False."""

    def compute(rows: RowContext) -> Value:
        found = any_of(mask for condition in conditions for mask in condition(rows).values())
        if found is None:
            return {BOOL: rows.repeat(False, BOOL)}
        return {BOOL: found.fill_null(False) if found.has_nulls() else found}

    return Node((BOOL,), compute)


def _comparison(python: Comparison, left: pl.DataType, right: pl.DataType) -> Kernel | None:
    if left in NUMBERS and right in NUMBERS:
        return numbers.comparison(python, left, right)
    if left == right:
        return Kernel(BOOL, python, None if left == TEXT_LIST else exact(python))
    if all(type_ in NUMBERS or type_.is_decimal() for type_ in (left, right)):
        return Kernel(BOOL, python)
    if isinstance(left, pl.Datetime) and isinstance(right, pl.Datetime):
        return Kernel(BOOL, python) if (left.time_zone is None) == (right.time_zone is None) else None
    return None


def ordering(python: Comparison, left: Node, right: Node, source: str) -> Node:
    return apply(lambda *types: _comparison(python, *types), [left, right], source)


def equality(left: Node, right: Node, source: str) -> Node:
    never = Kernel(BOOL, operator.eq, exact(lambda a, b: a.is_null()))
    equal = apply(lambda *types: _comparison(operator.eq, *types) or never, [left, right], source)
    return _some([equal, choose(is_none(left), is_none(right), constant(False))])


def identity(node: Node, singleton: bool | None) -> Node:
    if singleton is None:
        return is_none(node)

    def overloads(type_: pl.DataType) -> Kernel:
        return Kernel(BOOL, bool, exact(lambda a: a == singleton if type_ == BOOL else a.is_null()))

    return _some([apply(overloads, [node], "")])


def among(node: Node, items: Sequence[Node], source: str) -> Node:
    return _some([equality(node, item, source) for item in items])


def among_constants(node: Node, items: Sequence[object], source: str) -> Node:
    members = frozenset(items)

    def overloads(type_: pl.DataType) -> Kernel:
        wanted = {TEXT: str, INT: int}.get(type_)
        if type_ == TEXT_LIST:
            return Kernel(BOOL, lambda _: False)
        if wanted is None or any(type(item) is not wanted for item in members - {None}):
            return Kernel(BOOL, members.__contains__)
        return Kernel(BOOL, members.__contains__, exact(lambda a: a.is_in(list(members - {None}))))

    return if_none(apply(overloads, [node], source), constant(None in members))


def inside(part: Node, whole: Node, source: str) -> Node:
    def overloads(outer: pl.DataType, inner: pl.DataType) -> Kernel | None:
        if (outer, inner) == (TEXT, TEXT):
            return Kernel(BOOL, operator.contains, exact(lambda a, b: a.str.contains(b, literal=True)))
        if (outer, inner) == (TEXT_LIST, TEXT):
            return Kernel(BOOL, operator.contains, exact(lambda a, b: a.list.contains(pl.lit(b))))
        return None

    found = apply(overloads, [whole, part], source)
    # `None in a_list` is False, while `None in a_text` has no result.
    is_list = Node((BOOL,), lambda rows: {BOOL: whole(rows)[TEXT_LIST].is_not_null()})
    return choose(is_list, truth(found), found) if TEXT_LIST in whole.types else found


def extreme(beats: Comparison, operands: Sequence[Node], source: str) -> Node:
    """For `min` and `max`, which keep the first of equals."""
    best = operands[0]
    for operand in operands[1:]:
        wins = ordering(beats, operand, best, source)
        best = choose(is_none(wins), constant(None), choose(truth(wins), operand, best))
    return best
