"""Decides each column's type from all files, and how each file spells it."""

import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import or_

import pyarrow as pa

from openetl_dagster.formats.inference.dates import LOCAL_DATES, SHORT_YEAR_DATES, DateSpelling, date_type
from openetl_dagster.formats.inference.grid import Grid
from openetl_dagster.formats.inference.numbers import AmongNumbers, NumberSpelling, number_type
from openetl_dagster.formats.inference.profile import ColumnProfile, Fit, profile_file
from openetl_dagster.formats.inference.spelling import BooleanSpelling, Extent, Spelling, ValueKind
from openetl_dagster.formats.inference.values import MISSING_MARKERS, ColumnReader, ambiguity
from openetl_dagster.formats.options import FormatOptions
from openetl_dagster.formats.plan import OnBadRow, ignore_bad_row
from openetl_dagster.types.columns import Family, family

_KINDS: dict[Family, ValueKind] = {
    "boolean": "boolean",
    "integer": "number",
    "decimal": "number",
    "float": "number",
    "date": "date",
    "timestamp": "date",
    "timestamptz": "date",
}
_DECLARED_BOOLEANS = BooleanSpelling(("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0"))


@dataclass
class FileProfile:
    """A file's undeclared columns, each under the table's name for it."""

    grid: Grid
    config: FormatOptions
    profiles: dict[str, ColumnProfile]
    rows: int | None
    # True numbers say nothing of how people wrote the others.
    numbers: Collection[str] = ()

    def __post_init__(self) -> None:
        self._lock = threading.Lock()

    @cached_property
    def _whole(self) -> "FileProfile":
        places = [place for place in range(len(self.grid.names)) if place not in self.grid.stated]
        return survey(self.grid, {str(place): place for place in places}, self.config, ignore_bad_row)

    def declared_sides(self, kind: ValueKind, place: int) -> set[str]:
        """What a declared column's other rows show, or else the other columns. Only this costs it a first pass."""
        with self._lock:
            sides = self._whole.sides(kind, [str(place)]) or self._whole.sides(kind)
        return set() if "," in sides and self.grid.delimiter == "," else sides

    @cached_property
    def fits(self) -> dict[str, Mapping[Spelling, Fit]]:
        """The spellings in which each column could be read. With none, it is text."""
        return {name: self._credible(profile) for name, profile in self.profiles.items()}

    def _credible(self, profile: ColumnProfile) -> Mapping[Spelling, Fit]:
        grid, placeholders = self.grid, profile.placeholders
        # Two kinds of marker, or both NULL and "" from a writer that tells them apart, are values.
        if self.config.null_values is None and len(placeholders - {""}) > 1:
            return {}
        if "" in placeholders and grid.is_exact and (profile.has_nulls or grid.has_bare_nulls):
            return {}
        if profile.has_values and len(profile.fits) == 1 and _expects_points(grid) and not self.config.decimal:
            ((spelling, fit),) = profile.fits.items()
            # 1.200.300 is a version or an address, unless the file is of the kind that has decimal commas.
            if spelling.side == "," and not fit.extent.scale:
                return {}
        return profile.fits

    def sides(self, kind: ValueKind, names: Sequence[str] | None = None) -> set[str]:
        """The conventions that some of the file's columns, or else any, can only be read in."""
        found: set[str] = set()
        for name in self.profiles if names is None else names:
            fits = {spelling: fit for spelling, fit in self.fits.get(name, {}).items() if spelling.kind == kind}
            sides = {spelling.side for spelling, fit in fits.items() if _type(kind, fit.extent)}
            if len(sides) == 1 and self.profiles[name].has_values and name not in self.numbers:
                found |= {side for side in sides if side}
        return found


def survey(grid: Grid, places: Mapping[str, int], config: FormatOptions, on_bad_row: OnBadRow) -> FileProfile:
    if not places:
        return FileProfile(grid, config, {}, None)
    is_local = not grid.is_exact
    stated = [DateSpelling(format, is_set=True) for format in config.date_format]
    dates = [*LOCAL_DATES, *SHORT_YEAR_DATES] if is_local else [DateSpelling()]

    def spellings(place: int) -> list[Spelling]:
        numbers = _numbers(config, is_local=is_local, has_points=place in grid.numbers)
        return [*stated, BooleanSpelling(), *numbers, *dates]

    candidates = {place: spellings(place) for place in places.values()}
    profiles, rows = profile_file(grid, candidates, config.null_values, on_bad_row)
    for place in profiles.keys() & grid.quoted:
        # A writer that leaves some values bare does so for integers and booleans, so "123" is text.
        fits = profiles[place].fits
        fits = {s: fit for s, fit in fits.items() if _type(s.kind, fit.extent) not in (pa.int64(), pa.bool_())}
        profiles[place] = replace(profiles[place], fits=fits)
    numbers = {name for name, place in places.items() if place in grid.numbers}
    return FileProfile(grid, config, {name: profiles[place] for name, place in places.items()}, rows, numbers)


def infer_type(name: str, surveys: Sequence[FileProfile]) -> pa.DataType:
    surveys = [one for one in surveys if name in one.profiles]
    if not (filled := [one for one in surveys if one.profiles[name].has_values]):
        return pa.string() if any(one.profiles[name].placeholders for one in surveys) else pa.null()
    # Spellings come in order of preference.
    for kind in dict.fromkeys(spelling.kind for spelling in filled[0].fits[name]):
        choices = [[fit for s, fit in one.fits[name].items() if s.kind == kind] for one in surveys]
        if all(choices):
            # Where spellings differ, any will do to tell whether this is text.
            if _type(kind, reduce(or_, (fits[0].extent for fits in choices))) is None:
                continue
            chosen = [one.fits[name][_choose(name, kind, one, surveys)] for one in filled]
            return _type(kind, reduce(or_, (fit.extent for fit in chosen))) or pa.string()
    return pa.string()


def inferred_column(
    name: str, field: pa.Field, place: int, one: FileProfile, surveys: Sequence[FileProfile]
) -> ColumnReader:
    profile, null_values = one.profiles[name], one.config.null_values or ()
    if (kind := _KINDS.get(family(field.type))) is None:
        return ColumnReader(field, place, null_values=null_values)
    missing = ("", *profile.placeholders)
    if not profile.has_values:
        return ColumnReader(field, place, null_values=null_values, missing=missing)
    spelling = _choose(name, kind, one, surveys)
    fit = one.fits[name][spelling]
    is_plain = fit.is_plain and not (profile.placeholders or profile.is_padded)
    is_plain = is_plain and not fit.extent.traits & {"infinite", "exponent", "far"}
    return ColumnReader(field, place, (spelling,), null_values, missing, is_plain, prefers_plain=fit.is_plain)


def declared_column(field: pa.Field, place: int, one: FileProfile) -> ColumnReader:
    """Its cells have not been seen, so it keeps every spelling that the file's other columns leave open."""
    config, what = one.config, family(field.type)
    null_values = config.null_values or ()
    if what in ("text", "binary"):
        return ColumnReader(field, place, null_values=null_values)
    missing = ("", *(MISSING_MARKERS if config.null_values is None and what != "json" else null_values))
    if (kind := _KINDS.get(what)) is None:
        return ColumnReader(field, place, null_values=null_values, missing=missing)
    spellings: Sequence[Spelling] = [_DECLARED_BOOLEANS]
    prefers_plain = True
    if kind == "number":
        spellings = _numbers(config, is_declared=True, has_points=place in one.grid.numbers)
    elif kind == "date":
        spellings = [DateSpelling(format, is_set=True) for format in config.date_format] or LOCAL_DATES
        prefers_plain = not any(format.startswith("%Y-%d") for format in config.date_format)
    if len(sides := one.sides(kind)) == 1:
        spellings = [spelling for spelling in spellings if spelling.is_stated or spelling.side in (None, *sides)]
    if kind == "number":
        prefers_plain = spellings[0].side == "." and (len(spellings) == 1 or _expects_points(one.grid))
    shown = partial(one.declared_sides, kind, place)
    return ColumnReader(field, place, tuple(spellings), null_values, missing, prefers_plain=prefers_plain, sides=shown)


def _choose(name: str, kind: ValueKind, one: FileProfile, surveys: Sequence[FileProfile]) -> Spelling:
    fits = {spelling: fit for spelling, fit in one.fits[name].items() if spelling.kind == kind}
    first = next(iter(fits))
    if first.is_stated:
        return first
    if len({fit.digest for fit in fits.values()}) > 1:
        # The file's other columns decide, or else this column in the other files.
        sides = one.sides(kind) or set().union(*(other.sides(kind, [name]) for other in surveys))
        if not sides and kind == "number" and fits[first].is_plain and _expects_points(one.grid):
            return first
        if len(decided := [spelling for spelling in fits if {spelling.side} == sides]) != 1:
            raise one.grid.file.error(ambiguity(name, kind))
        first = decided[0]
    if isinstance(first, DateSpelling) and first.guesses_century:
        raise one.grid.file.error(ambiguity(name, kind))
    if first.side == "," and one.grid.delimiter == ",":
        raise one.grid.file.error(
            f'column "{name}" has values such as "1,5", which may be numbers or lists. '
            'Set decimal: "," for numbers, or declare the column as text under types.'
        )
    return first


def _numbers(
    config: FormatOptions, *, is_local: bool = True, is_declared: bool = False, has_points: bool = False
) -> list[NumberSpelling]:
    if has_points:
        return [(NumberSpelling if config.decimal else AmongNumbers)(".", True, is_declared, is_set=True)]
    if config.decimal:
        return [NumberSpelling(config.decimal, is_declared=is_declared, is_set=True)]
    return [NumberSpelling(mark, is_local, is_declared) for mark in (".," if is_local else ".")]


def _expects_points(grid: Grid) -> bool:
    """Semicolons are what spreadsheets use where the comma is the decimal mark."""
    return grid.is_exact or grid.delimiter != ";"


def _type(kind: ValueKind, extent: Extent) -> pa.DataType | None:
    return {"number": number_type, "date": date_type}[kind](extent) if kind != "boolean" else pa.bool_()
