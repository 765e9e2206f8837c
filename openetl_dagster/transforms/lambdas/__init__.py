"""A lambda over a row, as a vectorised Polars expression with Python's results. Its text is parsed, and never run.

`compile_lambda` gives an expression that raises `LambdaError` on a row where Python would raise. `bind_lambda` gives
the same function over a frame, which reports such rows in place of raising, for callers with a bad-row policy.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from openetl_dagster.transforms.lambdas.syntax import LambdaError, parse

if TYPE_CHECKING:
    import polars as pl

    from openetl_dagster.transforms.lambdas.function import RowFunction

__all__ = ["LambdaError", "bind_lambda", "check_lambda", "compile_lambda", "lambda_columns"]


def check_lambda(text: str) -> None:
    """Raises LambdaError if the lambda is invalid whatever the columns are."""
    parse(text)


def lambda_columns(text: str) -> list[str]:
    """The columns that it reads, each once."""
    return list(dict.fromkeys(parse(text).columns.values()))


def bind_lambda(text: str, schema: "Mapping[str, pl.DataType]") -> "RowFunction":
    from openetl_dagster.transforms.lambdas.function import RowFunction

    return RowFunction(parse(text), schema)


def compile_lambda(text: str, schema: "Mapping[str, pl.DataType]", label: str = "") -> "pl.Expr":
    """The error of a row starts with `label`."""
    return bind_lambda(text, schema).expression(label)
