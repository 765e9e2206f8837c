"""A row operation as a step of a pipeline, where a row that fails goes to the error policy."""

from collections.abc import Callable, Sequence

import polars as pl
import pyarrow as pa

from openetl_dagster.core.steps import Failure, Step
from openetl_dagster.transforms.columns import Computed, failures, find_field, write_column
from openetl_dagster.transforms.expressions.formulas import Formulas
from openetl_dagster.transforms.lambdas import bind_lambda
from openetl_dagster.transforms.polars_types import to_arrow
from openetl_dagster.types.errors import BadValueError, invalid_config
from openetl_dagster.types.frames import to_polars

# Returns the values, and for each kind of failure a mask of its rows, the column and the reason.
Evaluate = Callable[[pl.DataFrame], tuple[pl.Series, list[tuple[pl.Series, str, str]]]]


def formula_step(schema: pa.Schema, reads: Sequence[str], output: str, formula: Callable[[Formulas], pl.Expr]) -> Step:
    def prepare(types: pl.Schema) -> Evaluate:
        checks: list[tuple[pl.Expr, str, str]] = []

        def note(result: pl.Expr, given: pl.Expr, name: str, reason: str) -> pl.Expr:
            checks.append((result.is_null() & given, name, reason))
            return result

        value = formula(Formulas(types, note))
        wanted = {f"_openetl_{number}": one for number, one in enumerate([value, *(rows for rows, _, _ in checks)])}

        def evaluate(frame: pl.DataFrame) -> tuple[pl.Series, list[tuple[pl.Series, str, str]]]:
            try:
                values, *masks = frame.with_columns(**wanted).select(*wanted)
            except pl.exceptions.PolarsError:
                raise BadValueError(output, "has a value that needs more than 38 digits.") from None
            return values, [(rows, name, reason) for rows, (_, name, reason) in zip(masks, checks, strict=True)]

        return evaluate

    return _step(schema, reads, output, prepare)


def lambda_step(schema: pa.Schema, reads: Sequence[str], output: str, text: str) -> Step:
    def prepare(types: pl.Schema) -> Evaluate:
        try:
            function = bind_lambda(text, types)
        except ValueError as error:
            raise invalid_config(str(error)) from None

        def evaluate(frame: pl.DataFrame) -> tuple[pl.Series, list[tuple[pl.Series, str, str]]]:
            values, failed = function.evaluate(frame)
            return values, [(rows, output, f"cannot be computed: {reason.rstrip('.')}") for rows, reason in failed]

        return evaluate

    return _step(schema, reads, output, prepare)


def _step(schema: pa.Schema, reads: Sequence[str], output: str, prepare: Callable[[pl.Schema], Evaluate]) -> Step:
    spelled = {name: find_field(schema, name, "input_columns").name for name in reads}

    def framed(batch: pa.RecordBatch) -> pl.DataFrame:
        # With no columns, a frame would have no rows.
        arrays = {name: batch[own] for name, own in spelled.items()} or {"": pa.nulls(len(batch))}
        return to_polars(pa.table(arrays))

    empty = framed(pa.RecordBatch.from_pylist([], schema))
    evaluate = prepare(empty.schema)

    def compute(batch: pa.RecordBatch) -> Computed:
        values, failed = evaluate(framed(batch))
        found: list[Failure] = []
        for rows, name, reason in failed:
            values = pl.select(pl.when(~rows.fill_null(False)).then(values)).to_series()
            found += failures(rows.to_arrow(), spelled.get(name, name), reason)
        return to_arrow(values), found

    return write_column(schema, pa.field(output, to_arrow(evaluate(empty)[0]).type), spelled.values(), compute)
