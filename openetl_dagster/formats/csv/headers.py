"""Tells a table's header and data from the rows that people put around them. Rows are lists of trimmed cells."""

import re
from collections import Counter
from collections.abc import Sequence

from openetl_dagster.formats.file import File

Row = Sequence[str]
REPEAT_ADVICE = "the row repeats the header, as where files were joined. Remove it, or read the files themselves."
TOTAL_ADVICE = "this looks like a row of totals. Set skip_footer: 1 to leave it out, or 0 to read it as data."
_SHAPES = {
    "date": re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}(?:[ T]\d.*)?"),
    "number": re.compile(r"[-+]?[$€£]?\d[\d.,]*(?:[eE][-+]?\d+| ?[%€])?"),
    "boolean": re.compile("true|false", re.IGNORECASE),
    "time": re.compile(r"\d\d?(?::\d\d){1,2}"),
    "email": re.compile(r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+"),
    "uuid": re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE),
}
_YEAR = re.compile(r"(?:19|20)\d\d")
_UNIT = re.compile(r"\(.*\)|\[.*\]|[%$€£]|°.?|deg[CF]|[kcm]?m|[km]?g|[km]?Wh?|[mk]?m/[sh]|hPa|pcs|EUR|USD|GBP")
# A number in any spelling, such as (7.25), .5 or <5, or a spreadsheet's error.
_VALUE = re.compile(r"\W*+\d[\W\d]*+|#[A-Z/0]+[!?]")
# What stands where a column has no unit, or underlines the header.
_FILLER = re.compile(r"[-=_\u2013\u2014:]*")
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


def title_warning(titles: int, lines: Sequence[int]) -> str | None:
    """`titles` is what `count_titles` gave."""
    if not titles:
        return None
    above = lines[titles] - 1
    return f"what stands above line {above + 1} is taken for a title, and not read. To confirm, set skip_rows: {above}."


def refuse_data_as_header(file: File, rows: Sequence[Row], line: int) -> None:
    if any(map(_shape, rows[0])) and not _has_labels(rows[0], rows[1:]):
        raise file.error(
            "the first row looks like data. Set header: false if it is, or header: true if it names the columns.", line
        )


def refuse_second_header(file: File, rows: Sequence[Row], lines: Sequence[int], null_values: Sequence[str]) -> None:
    """`rows` start with the header. Read as data, a row of units or labels would turn numbers into text."""
    if len(rows) > 2 and len(rows[1]) > 1 and _is_second_header(rows[0], rows[1], rows[2:], null_values):
        raise file.error(
            "this looks like a row of units, or a second header. Set skip_below_header: 1 to leave it out, or 0 to "
            f"read it as data. If it names the columns, set skip_rows: {lines[1] - 1}.",
            lines[1],
        )


def _is_second_header(header: Row, row: Row, below: Sequence[Row], null_values: Sequence[str]) -> bool:
    cells = {place: cell for place, cell in enumerate(row) if cell.lower() not in _MISSING and cell not in null_values}
    words = {place: cell for place, cell in cells.items() if not _FILLER.fullmatch(cell)}
    shapes = {place: _shapes_at(below, place) for place in cells}
    if any(_shape(word) or _VALUE.fullmatch(word) for word in words.values()):
        # Years below a header whose cells span several columns.
        spans = not row[0] and any(not header[place] for place in words if place < len(header))
        return spans and len(words) > 1 and all(map(_YEAR.fullmatch, words.values()))
    if not words:
        return all(cell and _FILLER.fullmatch(cell) for cell in row) and any(len(cell) > 2 for cell in row)
    above_numbers = [cell for place, cell in words.items() if shapes[place] == {"number"}]
    above_values = {cell for place, cell in words.items() if shapes[place] and None not in shapes[place]}
    if any(map(_UNIT.fullmatch, above_numbers)):
        return True
    if len(above_numbers) == len(words):
        # Above a single row, words with no gap among them may well be values.
        return len(below) > 1 or len(words) < len(row)
    # A row of data may lack its numbers too, but then has the same word for each, such as "unknown".
    return bool(above_numbers) and len(above_values) > 1 and len(below) > 1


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
