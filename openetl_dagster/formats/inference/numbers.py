"""Numbers as people and programs write them."""

import re
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.formats.inference.spelling import Normalized, Spelling, ValueStats, all_match, any_match, largest

_WHOLE = r"(?:0|[1-9]\d*)"
_SPECIAL = "NaN|nan|-?(?:Infinity|Inf|inf)"
_SPACERS = " \u00a0\u202f\u2009'’"
# Phone numbers and IP addresses can pass for grouped digits.
_CODE = r"\d{2,3}(?:[ .]\d{3}){2,}"
_QUANTITY = frozenset({"quantity"})
# A double round-trips every decimal of up to this many digits.
_FLOAT_DIGITS = 15


@dataclass(frozen=True)
class NumberSpelling(Spelling):
    kind = "number"
    mark: str
    # With thousands separators, and minus signs as accountants and word processors write them.
    is_local: bool = True
    # In a column declared a number, 007 and +47 are numbers too.
    is_declared: bool = False

    @property
    def convention(self) -> str:
        return self.mark

    def admits(self, cell: str) -> bool:
        return re.fullmatch(self._pattern, cell) is not None

    def usual_cells(self, stats: ValueStats) -> str | None:
        # Longer numbers must be measured, to tell whether a float or an integer holds them.
        is_short = stats.whole + stats.scale <= _FLOAT_DIGITS or "inexact" in stats.traits
        if not (is_short and 0 < stats.whole <= 18 and stats.scale <= 38 and stats.traits - {"inexact"} == _QUANTITY):
            return None
        fraction = rf"(?:\.\d{{1,{stats.scale}}})?" if stats.scale and self.mark == "." else ""
        return rf"-?(?:0|[1-9]\d{{0,{stats.whole - 1}}}){fraction}"

    def read(self, text: pa.Array) -> Normalized | None:
        if self.mark == "." and all_match(text, rf"-?{_WHOLE}(?:\.\d+)?"):
            return Normalized(text, _measure(text, _QUANTITY))
        if not all_match(text, self._pattern):
            return None
        traits = frozenset() if not self.is_stated and all_match(text, _CODE) else _QUANTITY
        plain = pc.replace_substring_regex(text, rf"[{_SPACERS}{self._other_mark}]|^\+", "")
        plain = pc.replace_substring_regex(plain, r"^(?:−(.*)|\((.*)\)|(.*)-)$", r"-\1\2\3")
        plain = pc.replace_substring(plain, self.mark, ".")
        return Normalized(text if plain.equals(text) else plain, _measure_any(plain, traits))

    @property
    def _other_mark(self) -> str:
        return "," if self.mark == "." else "."

    @cached_property
    def _pattern(self) -> str:
        whole, fraction = r"\d+" if self.is_declared else _WHOLE, rf"[{self.mark}]\d+"
        # 12E345 is more often a code than a number.
        exponent = r"(?:[eE][-+]?\d{1,3})"
        bare_exponent = exponent if self.is_declared else r"(?:[eE][-+]|e)\d{1,3}"
        plain = f"{whole}(?:{bare_exponent})?|(?:{whole})?{fraction}{exponent}?"
        if not self.is_local:
            return f"-?(?:{plain})|{_SPECIAL}"
        groups = [rf"[1-9]\d{{0,2}}(?:[{spacer}]\d{{3}})+" for spacer in (_SPACERS, self._other_mark)]
        groups += [r"[1-9]\d?(?:,\d\d)+,\d{3}"] if self.mark == "." else []
        amount = f"(?:{'|'.join(groups)})(?:{fraction})?|{whole}{fraction}"
        signs = "-−+" if self.is_declared else "-−"
        # (1) and 5- may be labels, so only an amount with a separator is negative in these ways.
        negative = f"{amount}|{whole}" if self.is_declared else amount
        return rf"[{signs}]?(?:{plain}|{amount})|\((?:{negative})\)|(?:{negative})-|{_SPECIAL}"


@dataclass(frozen=True)
class AmongNumbers(NumberSpelling):
    """For text cells among native numbers, whose decimal points do not tell what someone meant by 1,200."""

    def read(self, text: pa.Array) -> Normalized | None:
        return None if any_match(text, r"^\D*\d+,\d{3}\D*$") else super().read(text)


def read_integers(text: pa.Array) -> Normalized | None:
    """Plain integers read the same in every spelling."""
    return Normalized(text, _measure(text, _QUANTITY)) if all_match(text, f"-?{_WHOLE}") else None


def number_type(stats: ValueStats) -> pa.DataType | None:
    """None if no numeric type keeps every digit."""
    if "quantity" not in stats.traits:
        return None
    if "special" not in stats.traits:
        if not stats.scale and "long" not in stats.traits:
            return pa.int64()
        if (digits := stats.whole + stats.scale) <= 38:
            # Room to spare, so that the type does not change whenever a larger amount comes.
            return pa.decimal128(max(digits, 18), stats.scale)
    return pa.float64() if stats.traits & {"special", "exponent"} and "inexact" not in stats.traits else None


def cast_number(reading: Normalized, type_: pa.DataType) -> pa.Array:
    """Raises ValueError rather than change a value. Arrow's own cast wraps around on very long numbers."""
    text, stats = reading
    if pa.types.is_floating(type_):
        floats = text.cast(type_)
        if any_match(text.filter(pc.is_inf(floats)), r"\d"):
            raise ValueError("too large")
        return floats
    if stats.whole + stats.scale > 76:
        raise ValueError("too long")
    return text.cast(pa.decimal256(76, stats.scale)).cast(type_)


def _measure(text: pa.Array, traits: frozenset[str]) -> ValueStats:
    """Measure numbers that have no exponent."""
    whole, scale = _digits(text)
    stats = ValueStats(largest(whole), largest(scale), traits)
    if stats.whole > 18 and not _fits_int64(text):
        stats |= ValueStats(traits=frozenset({"long"}))
    if stats.whole + stats.scale > _FLOAT_DIGITS and not fits_float(text):
        stats |= ValueStats(traits=frozenset({"inexact"}))
    return stats


def _measure_any(text: pa.Array, traits: frozenset[str]) -> ValueStats:
    text = text.drop_null()
    is_special = pc.match_substring_regex(text, "[nN]")
    is_scientific = pc.match_substring_regex(text, "[eE]")
    stats = _measure(text.filter(pc.invert(pc.or_(is_special, is_scientific))), traits)
    found = {"special"} if pc.any(is_special).as_py() else set()
    if len(scientific := text.filter(is_scientific)):
        mantissas, exponents = pc.extract_regex(scientific, r"(?P<m>[^eE]+)[eE]\+?(?P<e>.+)").flatten()
        (whole, scale), shift = _digits(mantissas), exponents.cast(pa.int32())
        stats |= ValueStats(largest(pc.add(whole, shift)), largest(pc.subtract(scale, shift)))
        found |= {"exponent"} | ({"long"} if stats.whole > 18 else set())
        found |= set() if fits_float(scientific) else {"inexact"}
    return stats | ValueStats(traits=frozenset(found))


def _digits(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The number of digits before the point, and after it."""
    length, point = pc.binary_length(text), pc.find_substring(text, ".")
    point = pc.if_else(pc.less(point, 0), length, point)
    sign = pc.starts_with(text, "-").cast(pa.int32())
    return pc.subtract(point, sign), pc.max_element_wise(pc.subtract(pc.subtract(length, point), 1), 0)


def _fits_int64(text: pa.Array) -> bool:
    try:
        text.cast(pa.int64())
    except pa.ArrowInvalid:
        return False
    return True


def fits_float(text: pa.Array) -> bool:
    """Whether each value's nearest double prints with the same digits."""

    def significant(numbers: pa.Array) -> pa.Array:
        return pc.utf8_trim(pc.replace_substring_regex(numbers, "[eE].*|[-.]", ""), "0")

    def fits(numbers: pa.Array) -> bool:
        printed = numbers.cast(pa.float64()).cast(pa.string())
        differs = pc.not_equal(printed, numbers)
        return bool(significant(printed.filter(differs)).equals(significant(numbers.filter(differs))))

    return fits(text[:64]) and fits(text)
