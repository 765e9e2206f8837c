"""Evaluates the parts of a lambda for a whole batch of rows.

Polars differs from Python in edge cases: integers wrap, NaN equals itself, and small floats print differently. So a
`Kernel` pairs Python's own function with a vectorised form, which marks the rows that it may have got wrong. Only those
rows fall back to Python, and only if they take that branch of the lambda.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import polars as pl

from openetl_dagster.transforms.lambdas.dtypes import BOOL, DATE, INT, TEXT, type_name, type_of
from openetl_dagster.transforms.lambdas.syntax import unsupported

# One series for each type, since in Python the type may differ from row to row. A row is null in all other series, and
# None is null in all.
Value = dict[pl.DataType, pl.Series]
# The values, and a mask of the rows that must fall back to Python.
Attempt = tuple[pl.Series, pl.Series | None]


class BadRowError(Exception):
    """Its message is safe to show. Python's own messages quote the value."""


@dataclass(frozen=True)
class RowContext:
    frame: pl.DataFrame
    taken: pl.Series | None = None
    failures: list[tuple[pl.Series, str]] = field(default_factory=list)
    known: dict["Node", Value] = field(default_factory=dict)

    def where(self, condition: pl.Series) -> "RowContext":
        return replace(self, taken=condition if self.taken is None else self.taken & condition)

    def repeat(self, value: Any, type_: pl.DataType) -> pl.Series:
        return pl.Series([value], dtype=type_).new_from_index(0, self.frame.height)


@dataclass(frozen=True, eq=False)
class Node:
    types: tuple[pl.DataType, ...]
    compute: Callable[[RowContext], Value]

    def __call__(self, rows: RowContext) -> Value:
        # A node that is used twice, like `a` in `a or b`, is first evaluated for its largest set of rows.
        if self not in rows.known:
            rows.known[self] = self.compute(rows)
        return rows.known[self]


@dataclass(frozen=True)
class Kernel:
    result: pl.DataType
    python: Callable[..., Any]
    vectorised: Callable[..., Attempt] | None = None
    fault: str = "has no result"


Overloads = Callable[..., Kernel | None]


def exact(vectorised: Callable[..., pl.Series]) -> Callable[..., Attempt]:
    """For a vectorised form that always agrees with Python, so that no row falls back."""
    return lambda *operands: (vectorised(*operands), None)


def constant(value: object) -> Node:
    types = () if value is None else (type_of(value),)
    return Node(types, lambda rows: {type_: rows.repeat(value, type_) for type_ in types})


def any_of(masks: Iterable[pl.Series | None]) -> pl.Series | None:
    present = [mask for mask in masks if mask is not None]
    return reduce(operator.or_, present) if present else None


def apply(overloads: Overloads, operands: Sequence[Node], source: str) -> Node:
    """Applies the kernel for the operands' types. The result is None wherever an operand is None."""
    kernels = {}
    for types in itertools.product(*(operand.types for operand in operands)):
        if (kernel := overloads(*types)) is None:
            names = " and ".join(map(type_name, types))
            raise unsupported(f"{source} does not work on {names}. Convert with int(), float() or str()")
        kernels[types] = kernel

    def compute(rows: RowContext) -> Value:
        values = [operand(rows) for operand in operands]
        result: Value = {}
        for types, kernel in kernels.items():
            part = _run(kernel, [value[type_] for value, type_ in zip(values, types, strict=True)], rows, source)
            other = result.get(kernel.result)
            result[kernel.result] = part if other is None else part.zip_with(part.is_not_null(), other)
        return result

    return Node(tuple(dict.fromkeys(kernel.result for kernel in kernels.values())), compute)


def _run(kernel: Kernel, operands: list[pl.Series], rows: RowContext, source: str) -> pl.Series:
    if kernel.vectorised:
        result, fallback = kernel.vectorised(*operands)
    else:
        result, fallback = rows.repeat(None, kernel.result), rows.repeat(True, BOOL)
    missing = any_of(operand.is_null() for operand in operands if operand.has_nulls())
    if missing is not None:
        result = result.zip_with(~missing, result.clear(1))
    if fallback is None or not fallback.any():
        return result
    fallback = (fallback if missing is None else fallback & ~missing).fill_null(False)
    fallback = rows.where(fallback).taken
    assert fallback is not None
    if not fallback.any():
        return result
    # For each row, the index of its answer.
    places = (fallback.cum_sum().cast(INT) - 1).clip(0)
    arguments = [operand.filter(fallback) for operand in operands]
    if len(arguments) == 1 and arguments[0].dtype in (TEXT, INT, DATE, BOOL):
        places = (arguments[0].rank("dense") - 1).gather(places)
        arguments = [arguments[0].unique().sort()]
    answers, faults = _run_python(kernel, arguments)
    for reason, failed in faults.items():
        mask = pl.repeat(False, len(answers), eager=True).scatter(failed, True)
        rows.failures.append((mask.gather(places) & fallback, f"{source} {reason}"))
    return pl.Series(answers, dtype=kernel.result).gather(places).zip_with(fallback, result)


def _run_python(kernel: Kernel, operands: list[pl.Series]) -> tuple[list[Any], dict[str, list[int]]]:
    answers: list[Any] = []
    faults: dict[str, list[int]] = {}
    python = kernel.python
    for arguments in zip(*(operand.to_list() for operand in operands), strict=True):
        try:
            answer = python(*arguments)
            if type(answer) is int and not -(2**63) <= answer < 2**63:
                raise OverflowError
        except (ArithmeticError, ValueError, LookupError, BadRowError) as error:
            faults.setdefault(_reason(error, kernel), []).append(len(answers))
            answer = None
        answers.append(answer)
    return answers, faults


def _reason(error: Exception, kernel: Kernel) -> str:
    if isinstance(error, ZeroDivisionError):
        return "divides by zero"
    if isinstance(error, OverflowError):
        return "overflows: the result does not fit in 64 bits"
    return str(error) if isinstance(error, BadRowError) else kernel.fault
