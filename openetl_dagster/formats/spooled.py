"""Formats that are parsed record by record. One pass puts them on disk, so that columns and types come from all."""

import weakref
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.formats.columns import distinct_names
from openetl_dagster.formats.file import File
from openetl_dagster.formats.inference.grid import Cells, Grid, T
from openetl_dagster.formats.inference.plan import plan_grids
from openetl_dagster.formats.inference.spelling import all_match
from openetl_dagster.formats.options import FormatOptions
from openetl_dagster.formats.plan import FilePlan, OnBadRow, reject_row
from openetl_dagster.runtime.disk.spool import Spool
from openetl_dagster.types.bad_rows import bisect
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.casting import cast_exact
from openetl_dagster.types.columns import family
from openetl_dagster.types.errors import AdapterError, BadValueError
from openetl_dagster.types.records import dumps, to_batch, to_column
from openetl_dagster.types.text import to_text

MAX_COLUMNS = 16384
MAX_DEPTH = 200
MAX_RECORD_SIZE = 64 << 20
TOO_DEEP = f"values are nested more than {MAX_DEPTH} levels deep, which is the limit."
TOO_LARGE = f"one record is over the limit of {MAX_RECORD_SIZE >> 20} MB. Set records to the rows inside it."
ATTRIBUTE = "@"
_CHUNK_ROWS, _CHUNK_SIZE = 4096, 2 << 20
# JSON has no word for these numbers, so the file target writes them as strings.
_SPECIAL = "NaN|-?Infinity"
_LINE, _TEXT, _PROBLEM = "\0line", "\0text", "\0problem"


class Record(NamedTuple):
    line: int
    values: dict[str, Any]
    # In characters, roughly.
    size: int
    text: str | None = None
    # Why the record cannot be read.
    problem: str | None = None


@dataclass
class Notes:
    """What a parser learns of its file on the way. Columns go by their keys in the records."""

    keys: dict[str, None] = field(default_factory=dict)
    # Keys that turned out to be no columns.
    gaps: set[str] = field(default_factory=set)
    # The value of `records` that was detected.
    detected: str | None = None
    # Whether values have their own types, so that text is never taken for anything else.
    is_typed: bool = False
    is_exact: bool = False
    # Whether it lacks even the empty document that its format has for no rows.
    is_blank: bool = False
    has_attributes: bool = False
    # These become the Grid's.
    stated: dict[str, pa.DataType] = field(default_factory=dict)
    numbers: set[str] = field(default_factory=set)
    unspelled: set[str] = field(default_factory=set)
    warning: str | None = None
    # As in FilePlan.
    repeats: dict[str, str] = field(default_factory=dict)


Parser = Callable[[File, FormatOptions, Notes], Generator[Record, None, None]]


class _Store:
    """One spool for all of a table's files, since a glob may match thousands."""

    def __init__(self) -> None:
        self.spool = Spool(mixed_as_json=True)
        # The keys that hold something other than numbers.
        self.wordy: set[str] = set()
        self.first_error: AdapterError | None = None
        weakref.finalize(self, self.spool.close)

    def add(self, file: File, records: Iterable[Record], notes: Notes, keeps_text: bool, on_bad_row: OnBadRow) -> None:
        for chunk in _chunks(records):
            if good := [record for record in chunk if not record.problem]:
                notes.keys |= dict.fromkeys(chain.from_iterable(record.values for record in good))
            if len(notes.keys) > MAX_COLUMNS:
                raise file.error(f"there are more than {MAX_COLUMNS:,} columns, which is the limit.", chunk[0].line)
            bad = [record for record in chunk if record.problem]
            for start, result in _batches(good, keeps_text):
                if isinstance(result, AdapterError):
                    bad.append(good[start]._replace(problem=result.message))
                else:
                    self.spool.add(result, file.path)
                    columns = zip(result.schema.names, result.columns, strict=True)
                    self.wordy.update(key for key, array in columns if key not in self.wordy and _is_wordy(array))
            if bad:
                bad.sort(key=lambda record: record.line)
                self.first_error = self.first_error or file.error(str(bad[0].problem), bad[0].line)
                if on_bad_row is None:
                    raise self.first_error
                rows = [{_LINE: one.line, _TEXT: _text(one), _PROBLEM: _printable(str(one.problem))} for one in bad]
                self.spool.add(to_batch(rows), file.path + _PROBLEM)


@dataclass(frozen=True)
class _SpooledCells(Cells):
    grid: "_SpooledGrid"
    batch: pa.RecordBatch
    rejected: dict[int, AdapterError] = field(default_factory=dict)

    def columns(self, places: Sequence[int]) -> list[pa.Array]:
        return list(map(self._column, places))

    def _column(self, place: int) -> pa.Array:
        array = self.batch.column(self.grid.keys[place])
        if place in self.grid.long:
            return pc.ascii_trim(to_text(array), '"')
        return array if place in self.grid.typed else to_text(array)

    def is_text(self, marker: str) -> bool:
        return True

    def value_error(self, row: int, problem: str, column: str) -> AdapterError:
        return self.grid.file.error(problem, self.batch.column(_LINE)[row].as_py(), column)

    def reject(self, rows: Collection[int], problem: str, column: str) -> None:
        for row in rows:
            self.rejected.setdefault(row, self.value_error(row, problem, column))


@dataclass(frozen=True, kw_only=True)
class _SpooledGrid(Grid):
    store: _Store
    keys: Sequence[str]
    # The places that the spool holds in their final types.
    typed: Collection[int]
    long: Collection[int]

    def map(self, work: Callable[[Cells], T], on_bad_row: OnBadRow) -> Generator[T, None, None]:
        for batch in self.store.spool.batches(label=self.file.path + _PROBLEM):
            for row in batch.select([_LINE, _TEXT, _PROBLEM]).to_pylist():
                reject_row(self.file.error(row[_PROBLEM], row[_LINE]), row[_TEXT], on_bad_row)
        for batch in self.store.spool.batches(label=self.file.path):
            cells = _SpooledCells(self, batch)
            result = work(cells)
            for row, error in sorted(cells.rejected.items()):
                reject_row(error, batch.column(_TEXT)[row].as_py() if _TEXT in batch.schema.names else None, on_bad_row)
            yield result


def plan_spooled(
    files: Sequence[File], config: FormatOptions, on_bad_row: OnBadRow, parse: Parser
) -> Sequence[FilePlan]:
    store, notes = _Store(), [Notes() for _ in files]
    for file, noted in zip(files, notes, strict=True):
        with closing(parse(file, config, noted)) as records:
            store.add(file, records, noted, bool(on_bad_row and config.types), on_bad_row)
        # A header may name columns that no row has.
        store.spool.add(pa.record_batch({key: pa.nulls(0) for key in noted.keys}))
    # No rows would empty a target, so a file that is merely broken must not pass for that.
    if store.first_error and not any(one.keys for one in notes):
        raise store.first_error
    if all(one.is_blank for one in notes):
        raise files[0].error("the file is empty. Export it again.")
    detected = {
        one.detected.casefold(): (file, one.detected) for file, one in zip(files, notes, strict=True) if one.detected
    }
    if len(detected) > 1:
        (first, here), (second, there), *_ = detected.values()
        raise second.error(f'the rows seem to be at "{there}", but at "{here}" in {first.name}. Set records.')
    # An attribute goes by its plain name, unless some file has an element of that name too.
    marked = {ATTRIBUTE + key for one in notes for key in one.keys if ATTRIBUTE + key in one.keys}
    types = {column.name: column.type for column in store.spool.schema}
    grids = [_grid(file, noted, store, types, marked) for file, noted in zip(files, notes, strict=True)]
    return plan_grids(grids, config, on_bad_row)


def _grid(file: File, notes: Notes, store: _Store, types: dict[str, pa.DataType], marked: set[str]) -> Grid:
    keys = [key for key in notes.keys if key not in notes.gaps]
    names = [key.removeprefix(ATTRIBUTE) if notes.has_attributes and key not in marked else key for key in keys]
    typed = {place: types[key] for place, key in enumerate(keys) if notes.is_typed or family(types[key]) == "json"}
    # Numbers that the spool could unite only as text or JSON are typed from their digits.
    long = {place for place in typed if keys[place] not in store.wordy and family(typed[place]) in ("text", "json")}
    typed = {place: type_ for place, type_ in typed.items() if place not in long}
    stated = {place: notes.stated[key] for place, key in enumerate(keys) if key in notes.stated}
    return _SpooledGrid(
        file=file,
        names=distinct_names(names),
        repeats=notes.repeats,
        is_exact=notes.is_exact,
        stated=stated | typed,
        numbers=long | {place for place, key in enumerate(keys) if key in notes.numbers},
        unspelled={place for place, key in enumerate(keys) if key in notes.unspelled},
        warning=notes.warning,
        store=store,
        keys=keys,
        long=long,
        typed={place for place, type_ in typed.items() if family(type_) not in ("null", "json")},
    )


@dataclass(frozen=True)
class KnownPlan(FilePlan):
    """A file whose types are known, so that it is read in one pass."""

    records: Callable[[], Generator[Record, None, None]]

    def read(self, names: Sequence[str], batch_size: int, on_bad_row: OnBadRow = None) -> Batches:
        schema, known = pa.schema(self.schema.field(name) for name in names), set(self.schema.names)
        with closing(self.records()) as records:
            for chunk in _chunks(records, min(batch_size, _CHUNK_ROWS)):
                for record in chunk:
                    if record.problem or not record.values.keys() <= known:
                        raise self.file.error(record.problem or "the row has an unexpected column.", record.line)
                try:
                    arrays = [
                        cast_exact(to_text(to_column(name, [one.values.get(name) for one in chunk])), column)
                        for name, column in zip(names, schema, strict=True)
                    ]
                except BadValueError as error:
                    raise self.file.error(error.message) from None
                yield pa.RecordBatch.from_arrays(arrays, schema=schema)


def _chunks(records: Iterable[Record], rows: int = _CHUNK_ROWS) -> Iterator[list[Record]]:
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += record.size
        if len(chunk) >= rows or size >= _CHUNK_SIZE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _batches(records: Sequence[Record], keeps_text: bool) -> Iterable[tuple[int, pa.RecordBatch | AdapterError]]:
    def attempt(start: int, size: int) -> pa.RecordBatch:
        some = records[start : start + size]
        batch = to_batch([record.values for record in some], mixed_as_json=True)
        batch = batch.append_column(_LINE, pa.array([record.line for record in some], pa.int64()))
        return batch.append_column(_TEXT, pa.array(map(_text, some), pa.string())) if keeps_text else batch

    return bisect(len(records), attempt) if records else ()


def _is_wordy(array: pa.Array) -> bool:
    if (kind := family(array.type)) in ("text", "json"):
        return not all_match(to_text(array), _SPECIAL if kind == "text" else rf'-?\d[-+.\deE]*|"(?:{_SPECIAL})"')
    return kind == "boolean"


def _text(record: Record) -> str:
    return dumps(record.values) if record.text is None else _printable(record.text)


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()
