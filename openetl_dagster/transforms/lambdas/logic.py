"""Truth, comparison and membership."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from openetl_dagster.transforms.lambdas.dtypes import BOOL, FLOAT, INT, NUMBERS, TEXT, TEXT_LIST
from openetl_dagster.transforms.lambdas.numbers import EXACT, beyond
from openetl_dagster.transforms.lambdas.values import (
    Attempt,
    Kernel,
    Node,
    RowContext,
    Value,
    any_of,
    apply,
    choose,
    constant,
    exact,
    if_none,
    is_none,
)

Comparison = Callable[[Any, Any], Any]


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
    def on_floats(a: pl.Series, b: pl.Series) -> Attempt:
        # In Polars, NaN equals itself and is the largest number.
        result = pl.Series(python(a.cast(FLOAT).to_numpy(), b.cast(FLOAT).to_numpy()))
        return result, any_of([beyond(a, EXACT), beyond(b, EXACT)])

    if left in NUMBERS and right in NUMBERS:
        on_integers = exact(lambda a, b: python(a.cast(INT), b.cast(INT)))
        return Kernel(BOOL, python, on_floats if FLOAT in (left, right) else on_integers)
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
