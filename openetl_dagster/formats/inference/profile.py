"""One pass over a file that finds, for each column, every spelling that fits all its values."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.formats.inference.dates import read_iso
from openetl_dagster.formats.inference.grid import Cells, Grid
from openetl_dagster.formats.inference.numbers import read_integers
from openetl_dagster.formats.inference.spelling import Normalized, Spelling, ValueStats
from openetl_dagster.formats.inference.values import MISSING_MARKERS, trimmed, without
from openetl_dagster.formats.plan import OnBadRow

# Plain integers and ISO dates are the same in all usual spellings, so they are read only once.
_SHARED = {"number": read_integers, "date": read_iso}


@dataclass(frozen=True)
class Fit:
    stats: ValueStats = field(default_factory=ValueStats)
    # True if Arrow can cast the values as they are written.
    is_plain: bool = True
    # Equal for two spellings that gave the same values.
    digest: int = 0

    def __or__(self, other: "Fit") -> "Fit":
        return Fit(self.stats | other.stats, self.is_plain and other.is_plain, hash((self.digest, other.digest)))


@dataclass(frozen=True)
class ColumnProfile:
    """What some cells of a column hold. If no spelling fits, the cells are text."""

    fits: Mapping[Spelling, Fit]
    has_values: bool = False
    has_nulls: bool = False
    # Cells that are text in a text column, and NULL in any other: empty ones in quotes, and markers such as NA.
    placeholders: frozenset[str] = frozenset()
    is_padded: bool = False

    def __or__(self, other: "ColumnProfile") -> "ColumnProfile":
        return ColumnProfile(
            {spelling: fit | other.fits[spelling] for spelling, fit in self.fits.items() if spelling in other.fits},
            self.has_values or other.has_values,
            self.has_nulls or other.has_nulls,
            self.placeholders | other.placeholders,
            self.is_padded or other.is_padded,
        )

    def usual_cells(self, *, is_exact: bool) -> str | None:
        """A pattern for cells that would leave this profile as it is."""
        if not self.has_values:
            return "" if self.has_nulls and not self.placeholders else None
        patterns = {one.usual_cells(fit.stats) if fit.is_plain else None for one, fit in self.fits.items()}
        markers = self.placeholders.intersection(() if is_exact else MISSING_MARKERS)
        if len(patterns) > 1 or (pattern := patterns.pop()) is None or self.is_padded or self.placeholders - markers:
            return None
        return "|".join([pattern, *map(re.escape, markers), *([""] if self.has_nulls else [])])


def profile_columns(
    grid: Grid, spellings: Mapping[int, Sequence[Spelling]], null_values: Sequence[str] | None, on_bad_row: OnBadRow
) -> tuple[dict[int, ColumnProfile], int]:
    """Profile each column whose index is in `spellings`, and count the rows."""
    profiles = {index: ColumnProfile(dict.fromkeys(candidates, Fit())) for index, candidates in spellings.items()}

    def observe(block: Cells) -> tuple[dict[int, ColumnProfile], int]:
        # What earlier blocks have ruled out is not tried again.
        known = {index: profile for index, profile in profiles.items() if profile.fits}
        patterns = {index: profile.usual_cells(is_exact=grid.is_exact) for index, profile in known.items()}
        usual = {index: pattern for index, pattern in patterns.items() if pattern is not None}
        # Most blocks hold nothing new, which a pattern shows much faster than parsing them does.
        if (count := block.count_if_matching(usual) if usual or not known else None) is not None:
            if len(usual) == len(known):
                return {}, count
            known = {index: profile for index, profile in known.items() if index not in usual}
        unsettled = {index: list(profile.fits) for index, profile in known.items()}
        columns = block.columns(list(unsettled) or [0])
        seen = {
            index: _profile(text, candidates, null_values, block, grid.is_exact)
            for (index, candidates), text in zip(unsettled.items(), columns, strict=False)
        }
        return seen, len(columns[0])

    rows = 0
    for seen, count in grid.map(observe, on_bad_row):
        profiles = profiles | {index: profiles[index] | profile for index, profile in seen.items()}
        rows += count
    return profiles, rows


def _profile(
    text: pa.Array, spellings: Sequence[Spelling], null_values: Sequence[str] | None, block: Cells, is_exact: bool
) -> ColumnProfile:
    has_nulls, values = text.null_count > 0, without(text, null_values or ()).drop_null()
    if not len(values):
        return ColumnProfile(dict.fromkeys(spellings, Fit()), has_nulls=has_nulls)
    # No spelling accepts placeholders or padding, so if a spelling fits, the column has neither.
    if fits := _fits(values, spellings):
        return ColumnProfile(fits, True, has_nulls)

    bare = values if is_exact else trimmed(values)
    candidates = pa.array(["", *(MISSING_MARKERS if null_values is None else null_values)])
    found = set(pc.unique(bare.filter(pc.is_in(bare, candidates))).to_pylist())
    if is_exact:
        found -= {marker for marker in found if marker and block.is_text(marker)}
    is_padded, rest = not bare.equals(values), without(bare, list(found)).drop_null()
    if not len(rest):
        fits = dict.fromkeys(spellings, Fit())
    elif found or is_padded:
        fits = _fits(rest, spellings)
    return ColumnProfile(fits, len(rest) > 0, has_nulls, frozenset(found), is_padded)


def _fits(values: pa.Array, spellings: Sequence[Spelling]) -> dict[Spelling, Fit]:
    head = values[:8].to_pylist()
    spellings = [spelling for spelling in spellings if all(map(spelling.admits, head))]
    kinds = {spelling.kind for spelling in spellings}
    shared = {kind: read(values) for kind, read in _SHARED.items() if kind in kinds}
    readings: dict[Spelling, Normalized] = {}
    for spelling in spellings:
        is_usual = not (spelling.kind == "date" and spelling.is_stated)
        if reading := (is_usual and shared.get(spelling.kind)) or spelling.read(values):
            readings[spelling] = reading
    fits = {spelling: Fit(reading.stats, reading.text is values) for spelling, reading in readings.items()}
    if len(fits) == 1:
        return fits
    return {s: fit if fit.is_plain else replace(fit, digest=_digest(readings[s].text)) for s, fit in fits.items()}


def _digest(text: pa.Array) -> int:
    return zlib.crc32(pc.binary_join(pa.ListArray.from_arrays([0, len(text)], text), "\n")[0].as_buffer())
