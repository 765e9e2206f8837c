"""Arithmetic, comparison, rounding and conversion to numbers."""

import operator
from collections.abc import Callable
from datetime import date
from typing import Any

import numpy as np
import polars as pl

from openetl_dagster.transforms.lambdas.dtypes import BOOL, DATE, FLOAT, INT, NUMBERS, TEXT, WHOLE
from openetl_dagster.transforms.lambdas.values import Attempt, BadRowError, Kernel, Overloads, any_of, exact

# A float holds every integer up to this one.
EXACT = 2**53
# Up to here a power of ten has 26 significant bits, which `scaled` relies on.
MAX_FAST_DIGITS = 11


def magnitude(values: pl.Series) -> int:
    ends: tuple[Any, Any] = (values.min(), values.max())
    return max(abs(int(end or 0)) for end in ends)


def beyond(values: pl.Series, limit: int) -> pl.Series | None:
    """A mask of the integers whose magnitude is `limit` or more. None if there are none."""
    if values.dtype != INT or magnitude(values) < limit:
        return None
    return (values >= limit) | (values <= -limit)


def arithmetic(python: Callable[[Any, Any], Any], left: pl.DataType, right: pl.DataType) -> Kernel | None:
    if left == right == DATE and python is operator.sub:
        return Kernel(pl.Duration("us"), date.__sub__, exact(lambda a, b: (a - b).cast(pl.Duration("us"))))
    if left not in NUMBERS or right not in NUMBERS:
        return None
    is_whole = left in WHOLE and right in WHOLE
    if is_whole and python is not operator.truediv:
        checked = _whole_power if python is operator.pow else python
        return Kernel(INT, checked, lambda a, b: _on_integers(python, a.cast(INT), b.cast(INT)))

    def vectorised(a: pl.Series, b: pl.Series) -> Attempt:
        result, fallback = _on_floats(python, a.cast(FLOAT), b.cast(FLOAT))
        return result, any_of([fallback, beyond(a, EXACT), beyond(b, EXACT)]) if is_whole else fallback

    return Kernel(FLOAT, _real_power if python is operator.pow else python, vectorised)


def comparison(python: Callable[[Any, Any], Any], left: pl.DataType, right: pl.DataType) -> Kernel:
    def on_floats(a: pl.Series, b: pl.Series) -> Attempt:
        # In Polars, NaN equals itself and is the largest number.
        result = pl.Series(python(a.cast(FLOAT).to_numpy(), b.cast(FLOAT).to_numpy()))
        return result, any_of([beyond(a, EXACT), beyond(b, EXACT)])

    on_integers = exact(lambda a, b: python(a.cast(INT), b.cast(INT)))
    return Kernel(BOOL, python, on_floats if FLOAT in (left, right) else on_integers)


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
    # NumPy uses the same algorithms as Python. Polars may divide by multiplying with the reciprocal.
    function = np.float_power if python is operator.pow else python
    with np.errstate(all="ignore"):
        result = pl.Series(function(a.to_numpy(), b.to_numpy()))
    return result, ~result.is_finite()


def _whole_power(base: int, exponent: int) -> int:
    if exponent < 0 and base:
        raise BadRowError("has a negative exponent, which needs float() around the base")
    if exponent > 64 and abs(base) > 1:
        raise OverflowError
    return int(base**exponent)


def _real_power(base: float, exponent: float) -> float:
    result = base**exponent
    if isinstance(result, complex):
        raise BadRowError("is not a real number")
    return float(result)


def signed(python: Callable[[Any], Any]) -> Overloads:
    """For `-x`, `+x` and `abs(x)`."""

    def overloads(type_: pl.DataType) -> Kernel | None:
        if type_ in WHOLE:
            return Kernel(INT, python, lambda a: (python(a.cast(INT)), beyond(a, 2**63 - 1)))
        if type_ == FLOAT:
            return Kernel(FLOAT, python, exact(lambda a: pl.Series(python(a.to_numpy()))))
        return None

    return overloads


def _fall_back_on_null(result: pl.Series) -> Attempt:
    return result, result.is_null() if result.has_nulls() else None


def to_int(type_: pl.DataType) -> Kernel | None:
    fault = "met a value that is not a whole number"
    if type_ in (*NUMBERS, TEXT):
        return Kernel(INT, int, lambda a: _fall_back_on_null(a.cast(INT, strict=False)), fault)
    return Kernel(INT, int) if type_.is_decimal() else None


def to_float(type_: pl.DataType) -> Kernel | None:
    if type_ in NUMBERS:
        return Kernel(FLOAT, float, exact(lambda a: a.cast(FLOAT)))
    if type_ == TEXT or type_.is_decimal():
        fault = "met text that is not a number"
        return Kernel(FLOAT, float, lambda a: _fall_back_on_null(a.cast(TEXT).cast(FLOAT, strict=False)), fault)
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
        nearest, fallback = scaled(values, digits or 0)
        if digits is None:
            return nearest.cast(INT, strict=False), fallback
        return pl.Series(nearest.to_numpy() / 10.0**digits), fallback

    def python(value: Any) -> Any:
        return round(value, digits)

    def overloads(type_: pl.DataType) -> Kernel | None:
        if type_ in WHOLE:
            return Kernel(INT, python, exact(lambda a: a.cast(INT)) if (digits or 0) >= 0 else None)
        if type_ != FLOAT:
            return None
        is_fast = 0 <= (digits or 0) <= MAX_FAST_DIGITS
        return Kernel(INT if digits is None else FLOAT, python, vectorised if is_fast else None, "met NaN")

    return overloads
