"""How a part of a lambda is worked out for a whole batch of rows.

Polars differs from Python at the edges: integers wrap, NaN equals itself, small floats print in another way. So each
operation is Python's own function, paired with a vectorised form that marks the rows it cannot vouch for. Only those
rows go through Python, and only where their branch is taken.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import polars as pl

from openetl_dagster.transforms.lambdas.syntax import refusal

BOOL, INT, FLOAT, TEXT, DATE = pl.Boolean(), pl.Int64(), pl.Float64(), pl.String(), pl.Date()
PIECES = pl.List(TEXT)

# As in Python, the type may differ from row to row. A row is null under each type but its own, or under all for None.
Value = dict[pl.DataType, pl.Series]
# The values, and the rows in doubt.
Attempt = tuple[pl.Series, pl.Series | None]


class RowFaultError(Exception):
    """A reason that is safe to show, as Python's own messages quote the value."""


@dataclass(frozen=True)
class Rows:
    frame: pl.DataFrame
    taken: pl.Series | None = None
    failures: list[tuple[pl.Series, str]] = field(default_factory=list)
    known: dict["Node", Value] = field(default_factory=dict)

    def where(self, condition: pl.Series) -> "Rows":
        return replace(self, taken=condition if self.taken is None else self.taken & condition)

    def repeat(self, value: Any, type_: pl.DataType) -> pl.Series:
        return pl.Series([value], dtype=type_).new_from_index(0, self.frame.height)


@dataclass(frozen=True, eq=False)
class Node:
    types: tuple[pl.DataType, ...]
    compute: Callable[[Rows], Value]

    def __call__(self, rows: Rows) -> Value:
        # A node that is used twice, as `a` in `a or b`, meets its widest set of rows first.
        if self not in rows.known:
            rows.known[self] = self.compute(rows)
        return rows.known[self]


@dataclass(frozen=True)
class Operation:
    result: pl.DataType
    python: Callable[..., Any]
    vectorised: Callable[..., Attempt] | None = None
    fault: str = "has no result"


Overloads = Callable[..., Operation | None]


def sure(vectorised: Callable[..., pl.Series]) -> Callable[..., Attempt]:
    return lambda *operands: (vectorised(*operands), None)


def type_of(value: object) -> pl.DataType:
    types: dict[type, pl.DataType] = {bool: BOOL, int: INT, float: FLOAT, str: TEXT}
    return types[type(value)]


def type_name(type_: pl.DataType) -> str:
    names: dict[pl.DataType, str] = {BOOL: "boolean", INT: "integer", FLOAT: "float", TEXT: "string"}
    return names.get(type_) or type_.base_type().__name__.lower()


def constant(value: object) -> Node:
    types = () if value is None else (type_of(value),)
    return Node(types, lambda rows: {type_: rows.repeat(value, type_) for type_ in types})


def any_of(masks: Iterable[pl.Series | None]) -> pl.Series | None:
    present = [mask for mask in masks if mask is not None]
    return reduce(operator.or_, present) if present else None


def keep(values: pl.Series, where: pl.Series) -> pl.Series:
    return values.zip_with(where, values.clear(1))


def apply(overloads: Overloads, operands: Sequence[Node], source: str) -> Node:
    """None wherever an operand is None."""
    operations = {}
    for types in itertools.product(*(operand.types for operand in operands)):
        if (operation := overloads(*types)) is None:
            names = " and ".join(map(type_name, types))
            raise refusal(f"{source} does not work on {names}. Convert with int(), float() or str()")
        operations[types] = operation

    def compute(rows: Rows) -> Value:
        values = [operand(rows) for operand in operands]
        result: Value = {}
        for types, operation in operations.items():
            part = _run(operation, [value[type_] for value, type_ in zip(values, types, strict=True)], rows, source)
            other = result.get(operation.result)
            result[operation.result] = part if other is None else part.zip_with(part.is_not_null(), other)
        return result

    return Node(tuple(dict.fromkeys(operation.result for operation in operations.values())), compute)


def choose(condition: Node, chosen: Node, otherwise: Node) -> Node:
    """`condition` is a boolean that is never None."""
    types = tuple(dict.fromkeys(chosen.types + otherwise.types))

    def compute(rows: Rows) -> Value:
        mask = condition(rows)[BOOL]
        yes, no = chosen(rows.where(mask)), otherwise(rows.where(~mask))
        nulls = {type_: pl.Series([None], dtype=type_) for type_ in types}
        return {type_: yes.get(type_, null).zip_with(mask, no.get(type_, null)) for type_, null in nulls.items()}

    return Node(types, compute)


def is_none(node: Node) -> Node:
    def compute(rows: Rows) -> Value:
        present = any_of(values.is_not_null() for values in node(rows).values())
        return {BOOL: rows.repeat(True, BOOL) if present is None else ~present}

    return Node((BOOL,), compute)


def if_none(node: Node, substitute: Node) -> Node:
    return choose(is_none(node), substitute, node)


def _run(operation: Operation, operands: list[pl.Series], rows: Rows, source: str) -> pl.Series:
    if operation.vectorised:
        result, doubtful = operation.vectorised(*operands)
    else:
        result, doubtful = rows.repeat(None, operation.result), rows.repeat(True, BOOL)
    missing = any_of(operand.is_null() for operand in operands if operand.has_nulls())
    if missing is not None:
        result = keep(result, ~missing)
    if doubtful is None or not doubtful.any():
        return result
    doubtful = (doubtful if missing is None else doubtful & ~missing).fill_null(False)
    doubtful = rows.where(doubtful).taken
    assert doubtful is not None
    if not doubtful.any():
        return result
    # For each row, its place among the answers.
    places = (doubtful.cum_sum().cast(INT) - 1).clip(0)
    asked = [operand.filter(doubtful) for operand in operands]
    if len(asked) == 1 and asked[0].dtype in (TEXT, INT, DATE, BOOL):
        places = (asked[0].rank("dense") - 1).gather(places)
        asked = [asked[0].unique().sort()]
    answers, faults = _ask_python(operation, asked)
    for reason, failed in faults.items():
        mask = pl.repeat(False, len(answers), eager=True).scatter(failed, True)
        rows.failures.append((mask.gather(places) & doubtful, f"{source} {reason}"))
    return pl.Series(answers, dtype=operation.result).gather(places).zip_with(doubtful, result)


def _ask_python(operation: Operation, operands: list[pl.Series]) -> tuple[list[Any], dict[str, list[int]]]:
    answers: list[Any] = []
    faults: dict[str, list[int]] = {}
    python = operation.python
    for arguments in zip(*(operand.to_list() for operand in operands), strict=True):
        try:
            answer = python(*arguments)
            if type(answer) is int and not -(2**63) <= answer < 2**63:
                raise OverflowError
        except (ArithmeticError, ValueError, LookupError, RowFaultError) as error:
            faults.setdefault(_reason(error, operation), []).append(len(answers))
            answer = None
        answers.append(answer)
    return answers, faults


def _reason(error: Exception, operation: Operation) -> str:
    if isinstance(error, ZeroDivisionError):
        return "divides by zero"
    if isinstance(error, OverflowError):
        return "overflows: the result does not fit in 64 bits"
    return str(error) if isinstance(error, RowFaultError) else operation.fault
