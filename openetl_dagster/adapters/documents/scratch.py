"""Keys and documents kept on disk, and the forms in which they are compared."""

import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Context, Decimal
from typing import Any, TypeVar

from openetl_dagster.adapters.documents.codec import Codec, Document
from openetl_dagster.adapters.documents.store import PAGE_BYTES, PAGE_ROWS
from openetl_dagster.types.errors import BadValueError

Row = TypeVar("Row", bound=Sequence[Any])
_EXACT = Context(prec=2000)
_NANOSECONDS = re.compile(r"\.\d{6}(\d{1,3})")
_MIDDLE = 10**79


def scratch(definitions: str) -> sqlite3.Connection:
    """A database with no name, which spills to the temporary folder and is gone even after a kill."""
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -32768; {definitions}")
    return database


def chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Of rows that start with a document's bytes."""
    chunk: list[Row] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += len(row[0])
        if len(chunk) >= PAGE_ROWS or size >= PAGE_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def token(codec: Codec, document: Document, names: Sequence[str]) -> str:
    """Equal for equal values. As in the stores, a number's type does not count."""
    return repr([_comparable(codec, document.get(name)) for name in names])


def _comparable(codec: Codec, value: Any) -> Any:
    if value is None or type(value) in (str, int):
        return value
    plain = codec.plain(value)
    if isinstance(plain, bool) or not isinstance(plain, int | float | Decimal):
        return codec.dump({"": value})
    number = Decimal(str(plain)).normalize(_EXACT)
    return int(number) if number.is_finite() and number == number.to_integral_value() else number


def rank(codec: Codec, document: Document, name: str | None) -> str:
    """Text that sorts as the document's version does. No version is the lowest."""
    if name is None or (value := codec.plain(document.get(name))) is None:
        return ""
    if value in ("infinity", "-infinity"):
        return "9" if value == "infinity" else "0"
    try:
        if isinstance(value, datetime) or (isinstance(value, str) and value[4:5] == "-"):
            value = _nanoseconds(value)
        return f"{_MIDDLE + int(value):081}"
    except (ValueError, TypeError, OverflowError):
        raise BadValueError(name, "is the tracking column, and has a value that is no time or whole number.") from None


def _nanoseconds(value: datetime | str) -> int:
    finer = _NANOSECONDS.search(value) if isinstance(value, str) else None
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
    return since // timedelta(microseconds=1) * 1000 + (int(finer[1].ljust(3, "0")) if finer else 0)
