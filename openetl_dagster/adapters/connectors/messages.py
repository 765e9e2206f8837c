"""Parses lines of JSON into messages, and keeps every digit of their numbers."""

import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import orjson

from openetl_dagster.types.records import exact_number

Message = dict[str, Any]
# The message type for a line that looks like a record but cannot be parsed.
BROKEN = "\0broken"

# Only lines with a number that a float might round take the slow parser. To find them, each digit is turned into
# 0 and each character that can precede a number into a colon. That is far faster than a regular expression.
_SIMPLIFY = bytes.maketrans(b"123456789.E,[ \t-", b"0000000000e:::::")
_LONG, _TINY = b":" + b"0" * 16, b"0e:000"
_RECORD = re.compile(rb'"type"\s*:\s*"RECORD"|^\s*\{\s*"record"\s*:')


def parse(block: bytes, *, keep_zeros: bool = False) -> Iterator[Message]:
    """A line that is not JSON becomes a LOG message. With `keep_zeros`, 1.50 stays 1.50."""
    exact = json.JSONDecoder(parse_float=_as_written if keep_zeros else exact_number).decode
    is_careful = keep_zeros or _may_round(block)
    for line in block.removeprefix(b"\xef\xbb\xbf").rstrip().split(b"\n"):
        is_exact = is_careful and (keep_zeros or _may_round(line))
        try:
            message = _parse_exactly(line, exact) if is_exact else orjson.loads(line)
        except ValueError:
            # Python's own writer allows NaN, and a number may be too large for a float.
            message = _parse_exactly(line, exact)
        if type(message) is dict:
            yield message


def _may_round(text: bytes) -> bool:
    simplified = text.translate(_SIMPLIFY)
    # Searching backwards is twice as fast, since both patterns end in the commonest byte.
    return simplified.rfind(_LONG) >= 0 or simplified.rfind(_TINY) >= 0


def _parse_exactly(line: bytes, exact: Callable[[str], Any]) -> Any:
    try:
        return exact(line.decode())
    except (ValueError, ArithmeticError, RecursionError):
        if _RECORD.search(line):
            return {"type": BROKEN}
        return {"type": "LOG", "log": {"message": line.decode(errors="replace")}} if line.strip() else None


def _as_written(text: str) -> float | Decimal:
    number = float(text)
    return number if repr(number) == text else Decimal(text)
