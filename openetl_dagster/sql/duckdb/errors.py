"""Turns DuckDB's errors into AdapterError, leaving out the row values that they quote."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from openetl_dagster.types.errors import AdapterError, ErrorCode

_ABOUT_VALUES = (duckdb.DataError, duckdb.IntegrityError, duckdb.InvalidInputException)
# Every failed commit raises the same class, so only the text tells a broken constraint from a full disk.
_BROKEN_CONSTRAINT = re.compile("constraint|duplicate key", re.IGNORECASE)


@contextmanager
def translated(file: Path, failure: ErrorCode) -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        text, code = str(error).partition("\n")[0], failure
        is_commit = isinstance(error, duckdb.TransactionException)
        if isinstance(error, _ABOUT_VALUES) or (is_commit and _BROKEN_CONSTRAINT.search(text)):
            text, code = _without_values(text), ErrorCode.VALIDATION_FAILED
        elif "set lock on file" in text or "different configuration" in text:
            text, code = "another program has the file open. Close it there", ErrorCode.CONNECTION_FAILED
        raise AdapterError(f"DuckDB, {file.name}: {text.rstrip('.')}.", code, cause=error) from None


def _without_values(text: str) -> str:
    if "uplicate" in text or "PRIMARY KEY" in text:
        return "a key would be in the table twice"
    # These name only the table and its columns.
    return text if "constraint failed" in text else re.sub(r""":? ?["'].*["']|: .*\d.*$""", "", text)
