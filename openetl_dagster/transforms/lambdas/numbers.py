"""Arithmetic, rounding and conversion to numbers."""

import operator
from collections.abc import Callable
from datetime import date
from typing import Any

import numpy as np
import polars as pl

from openetl_dagster.transforms.lambdas.values import (
    BOOL,
    DATE,
    FLOAT,
    INT,
    TEXT,
    Attempt,
    Operation,
    Overloads,
    RowFaultError,
    any_of,
    sure,
)

WHOLE = (BOOL, INT)
NUMBERS = (BOOL, INT, FLOAT)
# A float holds every integer up to this one.
EXACT = 2**53
# Up to here a power of ten has 26 significant bits, which `scaled` relies on.
MOST_FAST_DIGITS = 11


def magnitude(values: pl.Series) -> int:
    ends: tuple[Any, Any] = (values.min(), values.max())
    return max(abs(int(end or 0)) for end in ends)


def beyond(values: pl.Series, limit: int) -> pl.Series | None:
    """The integers of that size or more."""
    if values.dtype != INT or magnitude(values) < limit:
        return None
    return (values >= limit) | (values <= -limit)


def arithmetic(python: Callable[[Any, Any], Any], left: pl.DataType, right: pl.DataType) -> Operation | None:
    if left == right == DATE and python is operator.sub:
        return Operation(pl.Duration("us"), date.__sub__, sure(lambda a, b: (a - b).cast(pl.Duration("us"))))
    if left not in NUMBERS or right not in NUMBERS:
        return None
    is_whole = left in WHOLE and right in WHOLE
    if is_whole and python is not operator.truediv:
        exact = _whole_power if python is operator.pow else python
        return Operation(INT, exact, lambda a, b: _on_integers(python, a.cast(INT), b.cast(INT)))

    def vectorised(a: pl.Series, b: pl.Series) -> Attempt:
        result, doubtful = _on_floats(python, a.cast(FLOAT), b.cast(FLOAT))
        return result, any_of([doubtful, beyond(a, EXACT), beyond(b, EXACT)]) if is_whole else doubtful

    return Operation(FLOAT, _real_power if python is operator.pow else python, vectorised)


def _on_integers(python: Callable[[Any, Any], Any], a: pl.Series, b: pl.Series) -> Attempt:
    if python in (operator.floordiv, operator.mod):
        return python(a, b), any_of([b == 0, beyond(a, 2**63 - 1)])
    if python is operator.pow:
        size = a.cast(FLOAT).abs().pow(b.cast(FLOAT))
        return a.pow(b.clip(0, 63).cast(pl.UInt32)), (b < 0) | (b > 63) | (size >= 2.0**62)
    largest = magnitude(a) * magnitude(b) if python is operator.mul else magnitude(a) + magnitude(b)
    return python(a, b), None if largest < 2**63 else python(a.cast(FLOAT), b.cast(FLOAT)).abs() >= 2.0**62


def _on_floats(python: Callable[[Any, Any], Any], a: pl.Series, b: pl.Series) -> Attempt:
    if python in (operator.add, operator.sub, operator.mul):
        return python(a, b), None
    # NumPy's are the algorithms of Python. Polars divides by multiplying with the reciprocal, where it can.
    function = np.float_power if python is operator.pow else python
    with np.errstate(all="ignore"):
        result = pl.Series(function(a.to_numpy(), b.to_numpy()))
    return result, ~result.is_finite()


def _whole_power(base: int, exponent: int) -> int:
    if exponent < 0 and base:
        raise RowFaultError("has a negative exponent, which needs float() around the base")
    if exponent > 64 and abs(base) > 1:
        raise OverflowError
    return int(base**exponent)


def _real_power(base: float, exponent: float) -> float:
    result = base**exponent
    if isinstance(result, complex):
        raise RowFaultError("is not a real number")
    return float(result)


def signed(python: Callable[[Any], Any]) -> Overloads:
    """For `-x`, `+x` and `abs(x)`."""

    def overloads(type_: pl.DataType) -> Operation | None:
        if type_ in WHOLE:
            return Operation(INT, python, lambda a: (python(a.cast(INT)), beyond(a, 2**63 - 1)))
        if type_ == FLOAT:
            return Operation(FLOAT, python, sure(lambda a: pl.Series(python(a.to_numpy()))))
        return None

    return overloads


def _or_doubt(result: pl.Series) -> Attempt:
    return result, result.is_null() if result.has_nulls() else None


def to_int(type_: pl.DataType) -> Operation | None:
    fault = "met a value that is not a whole number"
    if type_ in (*NUMBERS, TEXT):
        return Operation(INT, int, lambda a: _or_doubt(a.cast(INT, strict=False)), fault)
    return Operation(INT, int) if type_.is_decimal() else None


def to_float(type_: pl.DataType) -> Operation | None:
    if type_ in NUMBERS:
        return Operation(FLOAT, float, sure(lambda a: a.cast(FLOAT)))
    if type_ == TEXT or type_.is_decimal():
        fault = "met text that is not a number"
        return Operation(FLOAT, float, lambda a: _or_doubt(a.cast(TEXT).cast(FLOAT, strict=False)), fault)
    return None


def scaled(values: pl.Series, digits: int) -> Attempt:
    """Each value times 10^digits, rounded half to even as if the product were exact."""
    floats, scale = values.to_numpy(), 10.0**digits
    with np.errstate(all="ignore"):
        product = floats * scale
        nearest = np.rint(product)
        # The product is itself rounded, which can make a false tie. Dekker's split recovers what it lost.
        ties = np.flatnonzero(np.abs(product - nearest) == 0.5)
        tied, half = floats[ties], product[ties]
        spread = tied * (2.0**27 + 1)
        high = spread - (spread - tied)
        lost = (high * scale - half) + (tied - high) * scale
        nearest[ties] = np.rint(half + np.sign(lost) / 4)
        return pl.Series(nearest), pl.Series(~(np.abs(product) < 2.0**50))


def rounding(digits: int | None) -> Overloads:
    def vectorised(values: pl.Series) -> Attempt:
        nearest, doubtful = scaled(values, digits or 0)
        if digits is None:
            return nearest.cast(INT, strict=False), doubtful
        return pl.Series(nearest.to_numpy() / 10.0**digits), doubtful

    def python(value: Any) -> Any:
        return round(value, digits)

    def overloads(type_: pl.DataType) -> Operation | None:
        if type_ in WHOLE:
            return Operation(INT, python, sure(lambda a: a.cast(INT)) if (digits or 0) >= 0 else None)
        if type_ != FLOAT:
            return None
        is_fast = 0 <= (digits or 0) <= MOST_FAST_DIGITS
        return Operation(INT if digits is None else FLOAT, python, vectorised if is_fast else None, "met NaN")

    return overloads
