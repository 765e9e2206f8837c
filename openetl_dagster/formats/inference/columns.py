"""Infers each column's type from all files, and decides how each file spells the column's values."""

import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from operator import or_

import pyarrow as pa

from openetl_dagster.formats.inference.dates import LOCAL_DATES, SHORT_YEAR_DATES, DateSpelling, date_type
from openetl_dagster.formats.inference.grid import Grid
from openetl_dagster.formats.inference.numbers import AmongNumbers, NumberSpelling, number_type
from openetl_dagster.formats.inference.profile import ColumnProfile, Fit, profile_columns
from openetl_dagster.formats.inference.spelling import BooleanSpelling, Spelling, ValueKind, ValueStats
from openetl_dagster.formats.inference.values import MISSING_MARKERS, ColumnReader, ambiguity
from openetl_dagster.formats.options import FormatOptions
from openetl_dagster.formats.plan import OnBadRow, ignore_bad_row
from openetl_dagster.types.columns import INSTANTS, family

_KINDS: dict[str, ValueKind] = {
    "boolean": "boolean",
    **dict.fromkeys(("integer", "decimal", "float"), "number"),
    **dict.fromkeys(INSTANTS, "date"),
}
_DECLARED_BOOLEANS = BooleanSpelling(("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0"))


@dataclass
class FileProfile:
    """What the first pass found in one file's undeclared columns, by the table's column names."""

    grid: Grid
    config: FormatOptions
    profiles: dict[str, ColumnProfile]
    rows: int | None
    # The columns with native numbers, which say nothing about how numbers in text cells are spelled.
    numbers: Collection[str] = ()
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @cached_property
    def _whole(self) -> "FileProfile":
        indices = [index for index in range(len(self.grid.names)) if index not in self.grid.stated]
        return profile_file(self.grid, {str(index): index for index in indices}, self.config, ignore_bad_row)

    def declared_conventions(self, kind: ValueKind, index: int) -> set[str]:
        """The conventions in a declared column's other rows, or else in other columns. This needs a first pass."""
        with self._lock:
            conventions = self._whole.conventions(kind, [str(index)]) or self._whole.conventions(kind)
        return set() if "," in conventions and self.grid.delimiter == "," else conventions

    @cached_property
    def fits(self) -> dict[str, Mapping[Spelling, Fit]]:
        """The spellings in which each column could be read. A column with none is text."""
        return {name: self._credible(profile) for name, profile in self.profiles.items()}

    def _credible(self, profile: ColumnProfile) -> Mapping[Spelling, Fit]:
        grid, placeholders = self.grid, profile.placeholders
        # Two different NULL markers in one column are more likely values. So is "" if the writer also wrote NULL.
        if self.config.null_values is None and len(placeholders - {""}) > 1:
            return {}
        if "" in placeholders and grid.is_exact and (profile.has_nulls or grid.has_bare_nulls):
            return {}
        if profile.has_values and len(profile.fits) == 1 and _expects_points(grid) and not self.config.decimal:
            ((spelling, fit),) = profile.fits.items()
            # 1.200.300 is a version or an address, unless the delimiter suggests decimal commas.
            if spelling.convention == "," and not fit.stats.scale:
                return {}
        return profile.fits

    def conventions(self, kind: ValueKind, names: Sequence[str] | None = None) -> set[str]:
        """The conventions that are proven by the named columns, or by any column if `names` is None."""
        found: set[str] = set()
        for name in self.profiles if names is None else names:
            fits = {spelling: fit for spelling, fit in self.fits.get(name, {}).items() if spelling.kind == kind}
            conventions = {spelling.convention for spelling, fit in fits.items() if _type(kind, fit.stats)}
            if len(conventions) == 1 and self.profiles[name].has_values and name not in self.numbers:
                found |= {convention for convention in conventions if convention}
        return found

    def inferred_column(self, name: str, field: pa.Field, index: int, files: Sequence["FileProfile"]) -> ColumnReader:
        profile, null_values = self.profiles[name], self.config.null_values or ()
        if (kind := _KINDS.get(family(field.type))) is None:
            return ColumnReader(field, index, null_values=null_values)
        missing = ("", *profile.placeholders)
        if not profile.has_values:
            return ColumnReader(field, index, null_values=null_values, missing=missing)
        spelling = _choose(name, kind, self, files)
        fit = self.fits[name][spelling]
        is_plain = fit.is_plain and not (profile.placeholders or profile.is_padded)
        is_plain = is_plain and not fit.stats.traits & {"infinite", "exponent", "far"}
        return ColumnReader(field, index, (spelling,), null_values, missing, is_plain, prefers_plain=fit.is_plain)


def profile_file(grid: Grid, indices: Mapping[str, int], config: FormatOptions, on_bad_row: OnBadRow) -> FileProfile:
    if not indices:
        return FileProfile(grid, config, {}, None)
    stated = [DateSpelling(format, is_stated=True) for format in config.date_format]
    dates = [DateSpelling()] if grid.is_exact else [*LOCAL_DATES, *SHORT_YEAR_DATES]
    candidates = {
        index: [*stated, BooleanSpelling(), *_numbers(grid, index, config), *dates] for index in indices.values()
    }
    profiles, rows = profile_columns(grid, candidates, config.null_values, on_bad_row)
    for index in profiles.keys() & grid.quoted:
        # A writer that leaves some values unquoted does so for integers and booleans, so "123" is text.
        fits = profiles[index].fits
        fits = {s: fit for s, fit in fits.items() if _type(s.kind, fit.stats) not in (pa.int64(), pa.bool_())}
        profiles[index] = replace(profiles[index], fits=fits)
    numbers = {name for name, index in indices.items() if index in grid.numbers}
    return FileProfile(grid, config, {name: profiles[index] for name, index in indices.items()}, rows, numbers)


def infer_type(name: str, files: Sequence[FileProfile]) -> pa.DataType:
    files = [file for file in files if name in file.profiles]
    if not (filled := [file for file in files if file.profiles[name].has_values]):
        return pa.string() if any(file.profiles[name].placeholders for file in files) else pa.null()
    # Spellings come in order of preference.
    for kind in dict.fromkeys(spelling.kind for spelling in filled[0].fits[name]):
        choices = [[fit for s, fit in file.fits[name].items() if s.kind == kind] for file in files]
        if all(choices):
            # Where spellings differ, any will do to tell whether this is text.
            if _type(kind, reduce(or_, (fits[0].stats for fits in choices))) is None:
                continue
            chosen = [file.fits[name][_choose(name, kind, file, files)] for file in filled]
            return _type(kind, reduce(or_, (fit.stats for fit in chosen))) or pa.string()
    return pa.string()


def declared_column(field: pa.Field, index: int, file: FileProfile) -> ColumnReader:
    """A declared column is not profiled, so it keeps every spelling that the file's other columns do not rule out."""
    config, what = file.config, family(field.type)
    null_values = config.null_values or ()
    if what in ("text", "binary"):
        return ColumnReader(field, index, null_values=null_values)
    missing = ("", *(MISSING_MARKERS if config.null_values is None and what != "json" else null_values))
    if (kind := _KINDS.get(what)) is None:
        return ColumnReader(field, index, null_values=null_values, missing=missing)
    spellings: Sequence[Spelling] = [_DECLARED_BOOLEANS]
    prefers_plain = True
    if kind == "number":
        spellings = _numbers(file.grid, index, config, is_declared=True)
    elif kind == "date":
        spellings = [DateSpelling(format, is_stated=True) for format in config.date_format] or LOCAL_DATES
        prefers_plain = not any(format.startswith("%Y-%d") for format in config.date_format)
    if len(conventions := file.conventions(kind)) == 1:
        spellings = [one for one in spellings if one.is_stated or one.convention in (None, *conventions)]
    if kind == "number":
        prefers_plain = spellings[0].convention == "." and (len(spellings) == 1 or _expects_points(file.grid))
    shown = partial(file.declared_conventions, kind, index)
    return ColumnReader(field, index, spellings, null_values, missing, prefers_plain=prefers_plain, conventions=shown)


def _choose(name: str, kind: ValueKind, file: FileProfile, files: Sequence[FileProfile]) -> Spelling:
    fits = {spelling: fit for spelling, fit in file.fits[name].items() if spelling.kind == kind}
    first = next(iter(fits))
    if first.is_stated:
        return first
    if len({fit.digest for fit in fits.values()}) > 1:
        # The file's other columns decide, or else this column in the other files.
        conventions = file.conventions(kind) or set().union(*(other.conventions(kind, [name]) for other in files))
        if not conventions and kind == "number" and fits[first].is_plain and _expects_points(file.grid):
            return first
        if len(decided := [spelling for spelling in fits if {spelling.convention} == conventions]) != 1:
            raise file.grid.file.error(ambiguity(name, kind))
        first = decided[0]
    if isinstance(first, DateSpelling) and first.guesses_century:
        raise file.grid.file.error(ambiguity(name, kind))
    if first.convention == "," and file.grid.delimiter == ",":
        raise file.grid.file.error(
            f'column "{name}" has values such as "1,5", which may be numbers or lists. '
            'Set decimal: "," for numbers, or declare the column as text under types.'
        )
    return first


def _numbers(grid: Grid, index: int, config: FormatOptions, *, is_declared: bool = False) -> list[NumberSpelling]:
    if index in grid.numbers:
        return [(NumberSpelling if config.decimal else AmongNumbers)(".", True, is_declared, is_stated=True)]
    if config.decimal:
        return [NumberSpelling(config.decimal, is_declared=is_declared, is_stated=True)]
    is_local = is_declared or not grid.is_exact
    return [NumberSpelling(mark, is_local, is_declared) for mark in (".," if is_local else ".")]


def _expects_points(grid: Grid) -> bool:
    """Semicolons are what spreadsheets use where the comma is the decimal mark."""
    return grid.is_exact or grid.delimiter != ";"


def _type(kind: ValueKind, stats: ValueStats) -> pa.DataType | None:
    return {"number": number_type, "date": date_type}[kind](stats) if kind != "boolean" else pa.bool_()
