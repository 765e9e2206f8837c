"""Binds masking rules to columns. If masking fails for a row, its value becomes NULL and is never passed on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from openetl_dagster.core.steps import Applied, Failure, Masked, Rows, Step
from openetl_dagster.transforms.masking.masks import Hide, Mask
from openetl_dagster.transforms.masking.matching import Match, Path, covers, require_matches
from openetl_dagster.transforms.masking.paths import NotJsonError, PathMasker
from openetl_dagster.types.columns import family, type_name
from openetl_dagster.types.errors import invalid_config

_PIECES = 16
_SEARCH_ROWS = 256


@dataclass(frozen=True)
class _Rule:
    written: str
    index: int
    path: Path | None
    hide: Hide
    result: pa.DataType

    def pieces(self, array: pa.Array) -> Iterator[tuple[pa.Array, str | None]]:
        """The masked column in pieces. A row that fails is a piece of its own: NULL, with the reason."""
        try:
            masked, reason = PathMasker(self.hide).masked(array, self.path), None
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


def bind_masks(rules: Sequence[tuple[str, Mask]], schema: pa.Schema, rows: Rows) -> Step:
    """Calls `rows` only for a path into JSON or a map. If there are no documents, the path is not checked."""
    bound: list[_Rule] = []
    output, masked = schema, _assign([written for written, _ in rules], schema, rows)
    hides = [mask.bind(written) for written, mask in rules]
    for one in masked:
        index = schema.names.index(one.column)
        others = tuple(other.path for other in masked if other.column == one.column and other.path and other != one)
        field, path = output.field(index), None if one.path is None else Path(one.path, others)
        result = _result_type(field, path)
        bound.append(_Rule(rules[one.rule][0], index, path, hides[one.rule], result))
        # The database's own type, such as varchar(20), would no longer fit. Its JSON type still does.
        still_json = family(result) == "json" == family(field.type)
        output = output.set(index, pa.field(one.column, result, metadata=field.metadata if still_json else None))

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

    return Step(output, apply, lineage={one.column: (one.column,) for one in masked}, masked=masked)


def _assign(fields: Sequence[str], schema: pa.Schema, rows: Rows) -> list[Masked]:
    """What each rule masks. A column that one rule spells exactly is left to that rule by the others."""
    nested = {one.name for one in schema if family(one.type) in ("json", "nested", "list")}
    found = [require_matches(field, schema.names, nested) for field in fields]
    masked: list[Masked] = []
    matches = [(rule, match) for rule, some in enumerate(found) for match in some]
    for rule, (column, path, is_exact) in sorted(matches, key=lambda pair: not pair[1].is_exact):
        earlier = [one for one in masked if one.column == column]
        for other in (one for one in earlier if is_exact and (covers(one.path, path) or covers(path, one.path))):
            both = f'"{fields[other.rule]}" and "{fields[rule]}"'
            raise invalid_config(f"masking: {both} mask the same value. Remove one.")
        if not any(covers(one.path, path) for one in earlier):
            masked.append(Masked(rule, column, path))
    for field, some in zip(fields, found, strict=True):
        _require_path(field, some, schema, rows)
    return masked


def _result_type(field: pa.Field, path: Path | None) -> pa.DataType:
    try:
        return PathMasker().masked(pa.nulls(0, field.type), path).type
    except pa.ArrowException:
        raise invalid_config(f'masking: "{field.name}" is {type_name(field)}, which has no text form.') from None


def _require_path(written: str, matches: Sequence[Match], schema: pa.Schema, rows: Rows) -> None:
    """Raises if none of the columns that a rule matches has its path, since the rule is then likely misspelt."""
    problems = []
    for column, path, _ in matches:
        if path is None:
            return
        field, masker = schema.field(column), PathMasker()
        _look_for(Path(path), field, masker, rows)
        if masker.found:
            return
        if masker.saw_document:
            problems.append(f'no row has the field "{written}". Check its spelling, or mask all of "{column}".')
        elif not masker.open_ended:
            hint = masker.hint(Path(path)) or f"The column is {type_name(field)}."
            problems.append(f'there is no field "{written}". {hint}')
    if problems:
        raise invalid_config(f"masking: {problems[0]}")


def _look_for(path: Path, field: pa.Field, masker: PathMasker, rows: Rows) -> None:
    # This raises for a type that has no text form.
    _result_type(field, path)
    masker.masked(pa.nulls(0, field.type), path)
    if masker.found or not masker.open_ended or family(field.type) == "null":
        return
    for batch in rows():
        for start in range(0, batch.num_rows, _SEARCH_ROWS):
            _search(masker, batch.column(field.name)[start : start + _SEARCH_ROWS], path)
            if masker.found:
                return


def _search(masker: PathMasker, array: pa.Array, path: Path) -> None:
    try:
        masker.masked(array, path)
    except Exception:
        # A bad document must not hide the good ones after it. It is reported when it is masked.
        for index in range(len(array)):
            with suppress(Exception):
                masker.masked(array[index : index + 1], path)
