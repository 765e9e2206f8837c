"""Binds masking rules to columns. Whatever goes wrong for a row, its value becomes NULL and is never passed on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from openetl_dagster.config.problems import suggest
from openetl_dagster.core.errors import invalid_config
from openetl_dagster.core.steps import Applied, Failure, Rows, Step
from openetl_dagster.core.types import family, find_column, type_name
from openetl_dagster.transforms.masking.masks import Hide, Mask
from openetl_dagster.transforms.masking.paths import NotJsonError, Walk

_PIECES = 16
_SEARCH_ROWS = 256


@dataclass(frozen=True)
class _Rule:
    written: str
    index: int
    path: str | None
    hide: Hide
    result: pa.DataType

    def pieces(self, array: pa.Array) -> Iterator[tuple[pa.Array, str | None]]:
        """The masked column in parts. A row that fails is a part of its own: NULL, with the reason."""
        try:
            masked, reason = Walk(self.hide).masked(array, self.path), None
        except NotJsonError:
            masked, reason = None, f'is not valid JSON, so "{self.written}" cannot be masked'
        except Exception as error:
            # The error's text may quote the value.
            masked, reason = None, f"has a value that cannot be masked ({type(error).__name__})"
        if masked is not None or len(array) <= 1:
            yield (pa.nulls(len(array), self.result) if masked is None else masked), reason
            return
        size = -(-len(array) // _PIECES)
        for start in range(0, len(array), size):
            yield from self.pieces(array[start : start + size])


def masked_column(field_path: str, schema: pa.Schema) -> str:
    """The column that a rule touches. A column whose name holds dots wins over a path."""
    return _split(field_path, schema)[0]


def bind_masks(rules: Sequence[tuple[str, Mask]], schema: pa.Schema, rows: Rows) -> Step:
    """Calls `rows` only for a path into JSON or a map. If it gives no documents, the path is taken on trust."""
    bound: list[_Rule] = []
    output = schema
    for written, mask in rules:
        name, path = _split(written, schema)
        index = schema.names.index(name)
        for other in bound:
            if other.index == index and _overlap(other.path, path):
                raise invalid_config(f'masking: "{other.written}" and "{written}" mask the same value. Remove one.')
        hide, field = mask.bind(written), output.field(index)
        if path is not None:
            _require_path(written, schema.field(index), path, rows)
        result = _result_type(field, path)
        bound.append(_Rule(written, index, path, hide, result))
        # The database's own type, such as varchar(20), would no longer fit. Its JSON type still does.
        still_json = family(result) == "json" == family(field.type)
        output = output.set(index, pa.field(name, result, metadata=field.metadata if still_json else None))

    def apply(batch: pa.RecordBatch) -> Applied:
        arrays, failures = batch.columns, []
        for rule in bound:
            pieces = list(rule.pieces(arrays[rule.index]))
            parts = [part for part, _ in pieces]
            arrays[rule.index] = parts[0] if len(parts) == 1 else pa.concat_arrays(parts)
            for reason in dict.fromkeys(reason for _, reason in pieces if reason):
                failed = pa.concat_arrays([pa.repeat(why == reason, len(part)) for part, why in pieces])
                failures.append(Failure(failed, output.names[rule.index], reason))
        return Applied(pa.RecordBatch.from_arrays(arrays, schema=output) if bound else batch, failures)

    names = [schema.names[rule.index] for rule in bound]
    return Step(output, apply, lineage={name: (name,) for name in names})


def _split(field_path: str, schema: pa.Schema) -> tuple[str, str | None]:
    parts = field_path.split(".")
    for length in range(len(parts), 0, -1):
        if (name := find_column(schema.names, ".".join(parts[:length]))) is not None:
            if schema.names.count(name) > 1:
                raise invalid_config(f'masking: several columns are named "{name}". Give each its own name.')
            return name, ".".join(parts[length:]).casefold() if length < len(parts) else None
    nearest = field_path if any("." in name for name in schema.names) else parts[0]
    raise invalid_config(f'masking: there is no column "{nearest}". {suggest(nearest, schema.names)}')


def _overlap(one: str | None, other: str | None) -> bool:
    return one is None or other is None or f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _unchanged(text: pa.Array) -> pa.Array:
    return text


def _result_type(field: pa.Field, path: str | None) -> pa.DataType:
    try:
        return Walk(_unchanged).masked(pa.nulls(0, field.type), path).type
    except pa.ArrowException:
        raise invalid_config(f'masking: "{field.name}" is {type_name(field)}, which has no text form.') from None


def _require_path(written: str, field: pa.Field, path: str, rows: Rows) -> None:
    _result_type(field, path)
    walk = Walk(_unchanged)
    walk.masked(pa.nulls(0, field.type), path)
    if walk.found or family(field.type) == "null":
        return
    if not walk.open_ended:
        hint = walk.hint(path) or f"The column is {type_name(field)}."
        raise invalid_config(f'masking: there is no field "{written}". {hint}')
    for batch in rows():
        for start in range(0, batch.num_rows, _SEARCH_ROWS):
            _search(walk, batch.column(field.name)[start : start + _SEARCH_ROWS], path)
            if walk.found:
                return
    if walk.saw_document:
        raise invalid_config(
            f'masking: no row has the field "{written}". Check its spelling, or mask all of "{field.name}".'
        )


def _search(walk: Walk, array: pa.Array, path: str) -> None:
    try:
        walk.masked(array, path)
    except Exception:
        # A bad document must not hide the good ones after it. It is reported when it is masked.
        for index in range(len(array)):
            with suppress(Exception):
                walk.masked(array[index : index + 1], path)
