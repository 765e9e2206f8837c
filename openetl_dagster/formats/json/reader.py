"""The reader of the JSON and JSON Lines formats."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from decimal import Decimal
from io import IncrementalNewlineDecoder
from itertools import chain
from typing import Any

import pyarrow as pa

from openetl_dagster.formats.columns import declared_types
from openetl_dagster.formats.envelopes import data_among, is_envelope, left_out
from openetl_dagster.formats.file import MAX_DEPTH, MAX_RECORD_SIZE, TOO_DEEP, TOO_LARGE, File
from openetl_dagster.formats.json.scanner import CUT_SHORT, DECODER, REPEATED_KEY, Ambiguous, Scanner, problem, texts
from openetl_dagster.formats.options import FormatOptions
from openetl_dagster.formats.plan import FilePlan, OnBadRow
from openetl_dagster.formats.spooled import KnownPlan, Notes, Record, plan_spooled
from openetl_dagster.types.columns import family
from openetl_dagster.types.records import dumps

TOP = "."
Path = tuple[str, ...]


def plan(files: Sequence[File], config: FormatOptions, on_bad_row: OnBadRow) -> Sequence[FilePlan]:
    return plan_spooled(files, config, on_bad_row, _parse)


def plan_known(file: File, schema: pa.Schema, delimiter: str | None) -> FilePlan:
    documents = [field.name for field in schema if family(field.type) == "json"]

    def records() -> Generator[Record, None, None]:
        for record in _lines(file, None) if file.format == "jsonl" else _document(file, None, TOP):
            record.values.update({name: dumps(record.values[name]) for name in documents if name in record.values})
            yield record

    return KnownPlan(file, schema, None, (), records)


def first_character(file: File, encoding: str | None = None) -> str:
    with closing(texts(file, encoding)) as chunks:
        return Scanner(file, chunks).peek()


def is_too_deep(value: Any, text: str) -> bool:
    if text.count("{") + text.count("[") <= MAX_DEPTH:
        return False
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (one.values() if type(one) is dict else one for one in level if type(one) in (dict, list))
        level = [item for items in inner for item in items if type(item) in (dict, list)]
    return bool(level)


def _parse(file: File, config: FormatOptions, notes: Notes) -> Generator[Record, None, None]:
    notes.is_typed = True
    if file.format == "jsonl":
        records = _lines(file, config.encoding)
    else:
        notes.is_blank = not (start := first_character(file, config.encoding))
        notes.detected = None if config.records or start != "{" else _detect(file, config.encoding, notes)
        records = _document(file, config.encoding, config.records or notes.detected or TOP)
    keys: tuple[str, ...] = ()
    declared: dict[str, pa.DataType] = {}
    for record in records:
        if config.types and keys != (keys := tuple(record.values)):
            declared = declared_types(config.types, keys)
        # A declared column is read from text, as in CSV.
        for key, type_ in declared.items():
            value = record.values[key]
            try:
                if type(value) in (float, Decimal) and family(type_) in ("integer", "decimal", "float"):
                    record.values[key] = str(value).replace(".", config.decimal or ".")
                    notes.numbers.update(() if config.decimal else [key])
                elif value is not None and (type(value) is not str or type_ == pa.json_()):
                    record.values[key] = dumps(value)
            except TypeError:
                record = record._replace(problem=f'column "{key}" holds text that is not valid Unicode.')
        yield record


def _record(line: int, value: Any, text: str) -> Record:
    if type(value) is Ambiguous:
        return Record(line, {}, len(text), text, REPEATED_KEY)
    if type(value) is not dict:
        return Record(line, {}, len(text), text, "a row must be a JSON object. Fix it, or check records.")
    if is_too_deep(value, text):
        return Record(line, {}, len(text), text, TOO_DEEP)
    return Record(line, value, len(text), text)


def _lines(file: File, encoding: str | None) -> Generator[Record, None, None]:
    def parsed(text: str) -> Record:
        try:
            return _record(line, DECODER.decode(text), text)
        except (RecursionError, ValueError, ArithmeticError) as error:
            if line == 1 and text.lstrip().startswith("["):
                raise file.error("this is a JSON array, not JSON Lines. Set format: json.", 1) from None
            return Record(line, {}, len(text), text, problem(error))

    line, rest, newlines = 1, "", IncrementalNewlineDecoder(None, translate=True)
    with closing(texts(file, encoding)) as chunks:
        for chunk in chain(chunks, [""]):
            *whole, rest = (rest + newlines.decode(chunk, final=not chunk)).split("\n")
            for text in whole:
                if text and not text.isspace():
                    yield parsed(text)
                line += 1
            if len(rest) > MAX_RECORD_SIZE:
                raise file.error(TOO_LARGE, line)
    if rest.strip():
        last = parsed(rest)
        # More rows may be missing, so this stops the run and is not just a bad row.
        if last.problem and rest.lstrip().startswith("{") and not rest.endswith("}"):
            raise file.error(CUT_SHORT, line)
        yield last


def _document(file: File, encoding: str | None, path: str) -> Generator[Record, None, None]:
    """Several documents may follow each other, as in JSON Lines that are saved as .json."""
    with closing(texts(file, encoding)) as chunks:
        scanner = Scanner(file, chunks)
        while scanner.peek():
            line, found = scanner.line, list[str]()
            yield from _rows_at(scanner, "" if path == TOP else path, found)
            if not found:
                advice = "Check records: it is a path of keys, as in data.items."
                raise file.error(f'there is nothing at "{path}". {advice}', line)


def _rows_at(scanner: Scanner, path: str, found: list[str]) -> Iterator[Record]:
    start = scanner.peek()
    if not path:
        found.append(start)
        for _ in scanner.items() if start == "[" else [None]:
            line, (value, text) = scanner.line, scanner.value()
            if value is not None or start == "[":
                yield _record(line, value, text)
    elif start == "{":
        for key in scanner.members():
            if key and (path == key or path.startswith(key + ".")):
                yield from _rows_at(scanner, path[len(key) + 1 :], found)
            else:
                _arrays(scanner, ())
    else:
        _arrays(scanner, ())


def _detect(file: File, encoding: str | None, notes: Notes) -> str:
    arrays, holders = dict[Path, bool](), list[str]()
    with closing(texts(file, encoding)) as chunks:
        scanner = Scanner(file, chunks)
        for key in scanner.members():
            is_null = scanner.peek() == "n"
            arrays |= _arrays(scanner, (key,))
            if not is_null and arrays.get((key,), True):
                holders.append(key)
        if scanner.peek():
            return TOP
    filled = [path for path, has_objects in arrays.items() if has_objects]
    # An object with only an empty array may be a row, or an export of no rows.
    empty = [path for path in arrays if path not in filled and is_envelope(path[-1])]
    if not (candidates := [*empty, *filled] or list(arrays)):
        return TOP
    at_top = [path for path in filled if len(path) == 1]
    if len(at_top) == 1 or (len(arrays) == 1 and empty):
        rows = (at_top or empty)[0]
        beside = data_among(key for key in holders if key != rows[0])
        if is_envelope(rows[-1]) or not (beside or empty):
            notes.warning = left_out(".".join(rows), beside)
            return ".".join(rows)
    choices = " or ".join(f'"{".".join(path)}"' for path in candidates[:5])
    raise file.error(f'it is not clear where the rows are. Set records to {choices}, or to "." for the whole object.')


def _arrays(scanner: Scanner, path: Path) -> dict[Path, bool]:
    """Skip a value. Returns the paths of its arrays that could hold rows, and whether each array has any."""
    start, found = scanner.peek(), dict[Path, bool]()
    if len(path) > MAX_DEPTH:
        raise scanner.file.error(TOO_DEEP, scanner.line)
    if start == "{":
        for key in scanner.members():
            found |= _arrays(scanner, (*path, key))
    elif start == "[":
        kinds = {type(scanner.value()[0]) for _ in scanner.items()}
        if kinds & {dict, Ambiguous} or not kinds:
            found[path] = bool(kinds)
    else:
        scanner.value()
    return found
