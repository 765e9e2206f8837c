"""Lines of JSON as messages, with every digit of their numbers."""

import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import orjson

from openetl_dagster.types.records import exact_number

Message = dict[str, Any]
# The type that stands for a line which looks like a record, and cannot be parsed.
BROKEN = "\0broken"

# Only lines with a number that a float might round take the slow parser. They are looked for in a sketch of the
# text, in which each digit is 0 and all that can come before a number is a colon. That is far faster than a pattern.
_SKETCH = bytes.maketrans(b"123456789.E,[ \t-", b"0000000000e:::::")
_LONG, _TINY = b":" + b"0" * 16, b"0e:000"
_RECORD = re.compile(rb'"type"\s*:\s*"RECORD"|^\s*\{\s*"record"\s*:')


def parse(block: bytes, *, keep_zeros: bool = False) -> Iterator[Message]:
    """A line that is no JSON comes as a log. With `keep_zeros`, 1.50 stays 1.50."""
    exact = json.JSONDecoder(parse_float=_as_written if keep_zeros else exact_number).decode
    has_doubts = keep_zeros or _may_round(block)
    for line in block.removeprefix(b"\xef\xbb\xbf").rstrip().split(b"\n"):
        try:
            message = _slowly(line, exact) if has_doubts and (keep_zeros or _may_round(line)) else orjson.loads(line)
        except ValueError:
            # Python's own writer allows NaN, and a number may be too large for a float.
            message = _slowly(line, exact)
        if type(message) is dict:
            yield message


def _may_round(text: bytes) -> bool:
    sketch = text.translate(_SKETCH)
    # Backwards is twice as fast, since both end in the commonest byte.
    return sketch.rfind(_LONG) >= 0 or sketch.rfind(_TINY) >= 0


def _slowly(line: bytes, exact: Callable[[str], Any]) -> Any:
    try:
        return exact(line.decode())
    except (ValueError, ArithmeticError, RecursionError):
        if _RECORD.search(line):
            return {"type": BROKEN}
        return {"type": "LOG", "log": {"message": line.decode(errors="replace")}} if line.strip() else None


def _as_written(text: str) -> float | Decimal:
    number = float(text)
    return number if repr(number) == text else Decimal(text)
