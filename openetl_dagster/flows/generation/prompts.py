"""Everything that is sent to a model. Rows are added only by `shown`, and only if the user opted in."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import orjson

from openetl_dagster.config.columns import ColumnDefinition
from openetl_dagster.config.secrets import redact
from openetl_dagster.flows.generation.answers import FINISH, UNDO, fields
from openetl_dagster.flows.generation.draft import Draft, Trials
from openetl_dagster.flows.model import OPERATIONS
from openetl_dagster.transforms.lambdas.syntax import ATTRIBUTES, FUNCTIONS, TEXT_METHODS, TIME_METHODS

_MAX_CELL = 200
_RULES = f"""\
You write a data flow that turns input tables into an output table. It starts from one input, the source, and each \
operation changes the current table. Answer with one JSON object, and nothing else.

Asked for the source, answer {{"source": NAME}} with the input whose rows are closest to the output's.
Asked for an operation, answer {{"operation": {{"operation_type": TYPE, ...its keys}}}}. Give null for a key that you \
do not need.

The output takes its columns from the current table by name, so other columns can stay. Writing a column that exists \
replaces it. Follow the descriptions, and never fill a column with a made-up constant.

A lambda is Python over one row, `r`. It may use r['column'], arithmetic, comparisons, and, or, not, in, if-else, \
`is None`, f-strings, indexes, slices, a constant dict with get, the functions {", ".join(FUNCTIONS)}, the text \
methods {", ".join(TEXT_METHODS)}, and on dates {", ".join((*ATTRIBUTES, *TIME_METHODS))}. Nothing else.

Operations:"""
_NOTES = {
    ("bind", "right_file_path"): "The name of an input.",
    ("union", "right_file_path"): "The name of an input.",
    ("switching", "mapping"): "A list of {value, column}: for each value, the column to copy.",
    ("unfold", "keys"): "The values of key_column that become columns. Required.",
}


@cache
def instructions() -> str:
    lines = [_RULES]
    for name, model in OPERATIONS.items():
        lines.append(f"{name}: {' '.join((model.__doc__ or '').split())}")
        lines += [f"  {key}: {_NOTES.get((name, key)) or model.model_fields[key].description}" for key in fields(name)]
    lines.append(f"{UNDO}: Takes back the last operation or, if there is none, the choice of source.")
    lines.append(f"{FINISH}: Ends the flow, once the table has the output's columns and rows, as described.")
    return "\n".join(lines)


def _json(value: Any) -> str:
    return orjson.dumps(value, default=str).decode()


def _declared(label: str, description: str | None, columns: Mapping[str, ColumnDefinition]) -> list[str]:
    described = [(f"  {_json(name)} ({column.type})", column.description) for name, column in columns.items()]
    return [f"{what}: {redact(text)}" if text else what for what, text in [(label, description), *described]]


def question(trials: Trials, draft: Draft | None, refused: Sequence[tuple[str, str]], shared_rows: int) -> str:
    """`refused` has the earlier answers to this question that failed, each with its error."""

    def shown(label: str, rows: Callable[[], Sequence[Mapping[str, Any]]]) -> list[str]:
        if not shared_rows:
            return []
        cut = [{k: v[:_MAX_CELL] if isinstance(v, str) else v for k, v in row.items()} for row in rows()]
        return [f"  {label}: {_json(row)}" for row in cut]

    job, lines = trials.job, []
    for name, one in job.offered.items():
        lines += _declared(f"Input {_json(name)}", one.description, one.columns)
        lines += shown("sample row", partial(trials.first_rows, name, shared_rows))
    lines += _declared(f"Output {_json(job.name)}", job.definition.description, job.definition.file_schema.columns)
    lines += shown("must have the row", lambda: job.definition.examples)
    if draft:
        lines += ["", f"Source: {_json(draft.source)}"]
        lines += [f"Step {number}: {_json(step)}" for number, step in enumerate(draft.steps, 1)]
        lines += ["", "Current table: " + ", ".join(f"{_json(n)} ({t})" for n, t in trials.walk(draft).types.items())]
        lines += shown("sample row", lambda: trials.run(draft).head(shared_rows).to_dicts())
        missing = trials.missing(draft)
        lines.append("Still to do:" if missing else "It has all the columns of the output.")
        lines += [f"  {one}" for one in missing]
    for answer, error in refused:
        lines += ["", f"You answered: {answer[:1000]}", f"That failed: {error}"]
    return "\n".join([*lines, "", "Give the next operation." if draft else "Give the source."])
