"""Tells a table's header and data from the rows that people put around them. Rows are lists of trimmed cells."""

import re
from collections import Counter
from collections.abc import Sequence

from openetl_dagster.adapters.files.readers.base import File

Row = Sequence[str]
TOTAL_ADVICE = "this looks like a row of totals. Set skip_footer: 1 to leave it out, or 0 to read it as data."
_SHAPES = {
    "date": re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}(?:[ T]\d.*)?"),
    "number": re.compile(r"[-+]?[$€£]?\d[\d.,]*(?:[eE][-+]?\d+| ?[%€])?"),
    "boolean": re.compile("true|false", re.IGNORECASE),
}
_YEAR = re.compile(r"(?:19|20)\d\d")
_UNIT = re.compile(r"\(\D*\)|\[\D*\]|\D{1,5}")
_MISSING = ("na", "n/a", "#n/a", "null", "\\n", "nan", "none", "-", "?", "inf", "-inf")
_TOTAL = re.compile(r"(?:grand |sub-?)?(?:totals?|totale?|sum|summe|gesamt):?", re.IGNORECASE)


def count_titles(file: File, rows: Sequence[Row], lines: Sequence[int]) -> int:
    """How many of the rows stand above the header. `lines` has the line number of each."""
    widths = Counter(map(len, rows))
    width = max(widths, key=lambda width: (widths[width], width))
    full = max(_filled(row) for row in rows if len(row) == width)

    def is_sparse(row: Row) -> bool:
        if _filled(row) == 1 and full > 1:
            # Unnamed index columns leave ",value" as a header.
            return len(row) < width or not row[-1]
        return 2 * _filled(row) <= full or (len(row) < width and row[0].startswith("#"))

    count = next((index for index, row in enumerate(rows) if not is_sparse(row)), 0)
    # A few short lines, then a gap, are details of the export.
    gaps = [index for index in range(1, min(len(rows), 20)) if lines[index] - lines[index - 1] > 1]
    if gap := next((i for i in reversed(gaps) if all(_filled(row) < _filled(rows[i]) for row in rows[:i])), 0):
        count = max(count, gap if _filled(rows[gap]) == full and _names_values(rows[gap:]) else 0)
    if not count:
        return 0

    above, header = rows[:count], rows[count]
    is_set_apart = count in gaps or all(row[0].startswith("#") for row in above)
    are_lone = all(_filled(row) == 1 for row in above)
    if any(map(_shape, header)):
        # Years and dates can name columns, but more often such a row is data.
        return count if (is_set_apart or are_lone) and _has_labels(header, rows[count + 1 :]) else 0
    if is_set_apart or _names_values(rows[count:]):
        return count
    if are_lone:
        raise file.error(
            "this may be a title or the header. "
            f"Set skip_rows: {lines[count] - 1} for a title; otherwise set skip_rows: 0 and check delimiter.",
            lines[0],
        )
    return 0


def refuse_data_as_header(file: File, rows: Sequence[Row], line: int) -> None:
    if len(rows) == 1:
        is_data = all(map(_shape, rows[0])) and not _has_labels(rows[0], [])
    else:
        is_data = any(map(_shape, rows[0])) and not _has_labels(rows[0], rows[1:])
    if is_data:
        raise file.error(
            "the first row looks like data. Set header: false if it is, or header: true if it names the columns.", line
        )


def refuse_units(file: File, rows: Sequence[Row], line: int) -> None:
    """A first row of only short words, each above a column of numbers."""
    if len(rows) < 3 or len(rows[0]) < 2:
        return
    words = {place: cell for place, cell in enumerate(rows[0]) if cell}
    if any(word.lower() not in _MISSING for word in words.values()) and all(
        _UNIT.fullmatch(word) and _shapes_at(rows[1:], place) == {"number"} for place, word in words.items()
    ):
        raise file.error(
            "this looks like a row of units. Set skip_below_header: 1 to leave it out, or 0 to read it as data.", line
        )


def is_total(last: Row, before: Row) -> bool:
    """Whether the last row is labelled as a total, and is also unlike the row before it."""
    place = next((place for place, cell in enumerate(last) if cell), 0)
    if len(last) != len(before) or not _TOTAL.fullmatch(last[place]) or "number" not in map(_shape, last):
        return False
    return _shape(before[place]) is not None or _filled(last) < _filled(before)


def _has_labels(header: Row, rows: Sequence[Row]) -> bool:
    """Whether a row that holds numbers or dates still reads as a header."""
    shaped = {place: cell for place, cell in enumerate(header) if _shape(cell)}
    cells = list(shaped.values())
    if len(cells) > 1 and all(map(_YEAR.fullmatch, cells)):
        return True
    if len(cells) > 1 and cells == [str(number) for number in range(len(cells))]:
        return True
    return _names_values([header, *rows]) or all(
        (below := _shapes_at(rows, place)) and _shape(cell) not in below for place, cell in shaped.items()
    )


def _names_values(rows: Sequence[Row]) -> bool:
    """Whether the first row has a word above a column of numbers, dates or booleans."""
    return any(
        cell.lower() not in ("", *_MISSING)
        and not _shape(cell)
        and (below := _shapes_at(rows[1:], place))
        and None not in below
        for place, cell in enumerate(rows[0])
    )


def _shapes_at(rows: Sequence[Row], place: int) -> set[str | None]:
    cells = [row[place] for row in rows[:20] if place < len(row)]
    return {_shape(cell) for cell in cells if cell and cell.lower() not in _MISSING}


def _shape(cell: str) -> str | None:
    return next((name for name, pattern in _SHAPES.items() if pattern.fullmatch(cell)), None)


def _filled(row: Row) -> int:
    return sum(map(bool, row))
