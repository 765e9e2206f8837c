"""Parses text as numbers. Nothing is rounded, and text such as "12 kg" is not a number."""

from collections.abc import Iterable
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.transforms.values import NO_TEXT
from openetl_dagster.transforms.values.patterns import WHITESPACE
from openetl_dagster.types.columns import family

NUMBERS = ("integer", "float", "decimal")
_PLAIN = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,4})?$"
_SPACERS = " '’\xa0\u202f"
# A float keeps every number of up to this many digits.
_FLOAT_DIGITS = 15
MAX_DIGITS = 76


def numerals(text: pa.Array, separator: str | None = None) -> pa.Array:
    """Each number in the form -1234.5e6, and NULL for other text."""
    if not pc.ascii_is_decimal(text).false_count:
        return text
    if separator != "," and not pc.match_substring_regex(text, _PLAIN).false_count:
        return text
    text = pc.utf8_trim(text, WHITESPACE)
    point, group = (",", ".") if separator == "," else (".", ",")
    spacer = f"[{group}{_SPACERS}]"
    whole = rf"(\d*|[1-9]\d{{0,2}}({spacer}\d{{3}})+|[1-9]\d?({spacer}\d\d)+{spacer}\d{{3}})"
    valid = pc.match_substring_regex(text, rf"^[-+−]?{whole}([{point}]\d*)?([eE][-+]?\d+)?$")
    if separator is None:
        valid = pc.and_not(valid, pc.match_substring_regex(text, rf"^\D?[\d{_SPACERS}]+,\d+([eE].*)?$"))
    text = pc.replace_substring_regex(text, rf"^\+|{spacer}", "")
    text = pc.replace_substring(pc.replace_substring(text, ",", "."), "−", "-")
    return pc.if_else(pc.and_(valid, pc.match_substring_regex(text, _PLAIN)), text, NO_TEXT)


def parse_numerals(clean: pa.Array, type_: pa.DataType) -> pa.Array:
    """NULL where the type cannot hold the number exactly."""
    if family(type_) == "float":
        unusual = _is_unusual(clean)
        answers = [not _fits_float(numeral) for numeral in clean.filter(unusual).to_pylist()]
        inexact = pc.replace_with_mask(unusual, unusual, pa.array(answers, pa.bool_()))
        return (pc.if_else(inexact, NO_TEXT, clean) if inexact.true_count else clean).cast(type_)
    if family(type_) == "integer":
        if (integers := _integers(clean)) is not None:
            return integers
        return pa.array([_integer(numeral) for numeral in clean.to_pylist()], type_)
    room = type_.precision - type_.scale
    if not _has_exponent(clean).true_count:
        whole, scale = _written_size(clean)
        if whole <= room and scale <= type_.scale:
            return clean.cast(type_)
    numbers = [numeral and Decimal(numeral) for numeral in clean.to_pylist()]
    return pa.array([None if number is None else _decimal(number, room, type_.scale) for number in numbers], type_)


def exact_type(chunks: Iterable[pa.Array]) -> pa.DataType:
    """The first of integer, float and decimal that changes no number."""
    all_integers = all_floats = True
    whole = scale = 0
    for clean in chunks:
        integers = _integers(clean)
        if integers is not None:
            largest = max(abs(end or 0) for end in pc.min_max(integers).as_py().values())
            all_floats, whole = all_floats and largest <= 2**53, max(whole, len(str(largest)))
            continue
        unusual = _is_unusual(clean)
        usual = clean.filter(pc.invert(unusual))
        all_integers = all_integers and _integers(usual) is not None
        sizes = [_written_size(usual)]
        for numeral in clean.filter(unusual).to_pylist():
            size, fits_float = _size(Decimal(numeral)), _fits_float(numeral)
            # A number that no type can hold is a bad row, and does not affect the type.
            if fits_float or sum(size) <= MAX_DIGITS:
                all_integers = all_integers and numeral.lstrip("-").isdigit() and _integer(numeral) is not None
                all_floats = all_floats and fits_float
                sizes.append(size)
        whole, scale = map(max, zip((whole, scale), *sizes, strict=True))
    if all_integers or all_floats:
        return pa.int64() if all_integers else pa.float64()
    if whole + scale <= 38:
        return pa.decimal128(38, scale)
    return pa.decimal256(MAX_DIGITS, min(scale, max(MAX_DIGITS - whole, MAX_DIGITS // 2)))


def _integers(clean: pa.Array) -> pa.Array | None:
    # Arrow is slow to fail, since it writes a message for each value.
    if pc.ascii_is_decimal(pc.ascii_ltrim(clean, "-")).false_count:
        return None
    try:
        return clean.cast(pa.int64())
    except pa.ArrowInvalid:
        return None


def _integer(numeral: str | None) -> int | None:
    number = None if numeral is None else _decimal(Decimal(numeral), 19, 0)
    return int(number) if number is not None and -(2**63) <= number < 2**63 else None


def _decimal(number: Decimal, whole: int, scale: int) -> Decimal | None:
    before, _, after = format(number, "f").partition(".")
    after = after.rstrip("0")
    return Decimal(f"{before}.{after}") if len(before.lstrip("-0")) <= whole and len(after) <= scale else None


def _fits_float(numeral: str) -> bool:
    """Whether the float prints as this number again. Past 2^53, a float cannot hold every integer exactly."""
    number = float(numeral)
    return Decimal(repr(number)) == Decimal(numeral) and (abs(number) <= 2**53 or "e" in numeral.lower())


def _size(number: Decimal) -> tuple[int, int]:
    """Digits before and after the point."""
    return max(number.adjusted() + 1, 0), max(-int(number.as_tuple().exponent), 0)


def _written_size(clean: pa.Array) -> tuple[int, int]:
    """The most digits before and after the point, of numerals with no exponent."""
    digits = pc.ascii_ltrim(clean, "-0")
    length, point = pc.binary_length(digits), pc.find_substring(digits, ".")
    whole = pc.if_else(pc.less(point, 0), length, point)
    return pc.max(whole).as_py() or 0, max((pc.max(pc.subtract(length, whole)).as_py() or 0) - 1, 0)


def _has_exponent(clean: pa.Array) -> pa.Array:
    return pc.or_(pc.ascii_is_lower(clean), pc.ascii_is_upper(clean))


def _is_unusual(clean: pa.Array) -> pa.Array:
    return pc.or_(pc.greater(pc.binary_length(clean), _FLOAT_DIGITS), _has_exponent(clean)).fill_null(False)
