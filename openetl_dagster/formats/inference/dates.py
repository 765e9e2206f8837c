"""Dates and times as people and programs write them."""

import re
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.formats.inference.spelling import Normalized, Spelling, ValueStats, any_match, largest
from openetl_dagster.types.text import FAR_YEAR, concat, parse_instants

_FORMATS = (
    "%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y",
    "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y",
)  # fmt: skip
_MONTHS = (
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
)  # fmt: skip
_MONTH = "(?P<b>" + "|".join(f"{name[:3]}(?:{name[3:]})?" for name in _MONTHS) + r"|sept)\.?"
_CODES = {
    "%Y": r"(?P<Y>[12]\d{3}|9999)",
    "%y": r"(?P<y>\d\d)",
    "%m": r"(?P<m>\d\d?)",
    "%b": _MONTH,
    "%B": _MONTH,
    "%d": r"(?P<d>\d\d?)",
    "%H": r"(?P<H>\d\d?)",
    "%I": r"(?P<H>\d\d?)",
    "%M": r"(?P<M>\d\d)",
    "%S": r"(?P<S>\d\d)",
    "%f": r"(?P<f>\d{1,9})",
    "%p": "(?P<p>[AP]M)",
    "%z": r"(?P<z>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)",
    "%%": "%",
}
_ANY_TIME = "(?:(?:T|,? +)%H:%M(?::%S(?:[.,]%f)?)?[ \u202f]?%p? ?%z?)?"
_ISO_START = re.compile(rf"\d{{4}}-\d\d-\d\d|{FAR_YEAR}")
_ISO_ZONE = re.compile(r".{10,}[T ].{2,}(?:Z|[+-][\d:]+)")
_SURE_DATE = r"^(?:\d{4}|[-+]\d{4,})-|:"
_MONTH_AND_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_CLOCK = r"[T ](?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d{1,6})?)?"
_INFINITE = ["infinity", "-infinity"]
# In microseconds since 1970.
_NANOSECOND_REACH = 2**63 // 1000


@dataclass(frozen=True)
class DateSpelling(Spelling):
    """Dates in a strftime format. ISO 8601 values may be mixed in."""

    kind = "date"
    format: str = ""

    @property
    def convention(self) -> str | None:
        return {"%d%m": "day first", "%m%d": "month first"}.get("".join(re.findall("%.", self.format)[:2]))

    @property
    def guesses_century(self) -> bool:
        return "%y" in self.format and not self.is_stated

    def admits(self, cell: str) -> bool:
        return bool(_ISO_START.match(cell) or cell in _INFINITE or (self.format and re.match(self._pattern, cell)))

    def usual_cells(self, stats: ValueStats) -> str | None:
        if self.is_stated or stats.scale != 6 or "sure" not in stats.traits or "infinite" in stats.traits:
            return None
        century = r"[1-9]\d" if "far" in stats.traits else "(?:1[7-9]|2[01])"
        day = rf"(?:{century}(?:\d\d-(?:{_MONTH_AND_DAY})|(?:0[48]|[2468][048]|[13579][26])-02-29)|2000-02-29)"
        if "zoned" in stats.traits:
            return rf"{day}{_CLOCK}(?:Z|[+-](?:0\d|1[0-4])(?::?[0-5]\d)?)" if "time" in stats.traits else None
        return f"{day}(?:{_CLOCK})?" if "time" in stats.traits else day

    def read(self, text: pa.Array) -> Normalized | None:
        if not self.format:
            return read_iso(text)
        found = pc.extract_regex(text, self._pattern)
        if found.null_count == len(found):
            return read_iso(text)
        parts = dict(zip(found.type.names, found.flatten(), strict=True))
        return read_iso(pc.if_else(found.is_valid(), _as_iso(parts), text))

    @cached_property
    def _pattern(self) -> str:
        # With nothing between them, only fixed widths tell the parts apart.
        is_packed = re.search("%[YymdH]%[YymdHM]", self.format)
        codes = {code: part.replace(r"\d\d?", r"\d\d") if is_packed else part for code, part in _CODES.items()}
        pattern = "".join(codes.get(piece) or re.escape(piece) for piece in re.split("(%.)", self.format))
        if not re.search("%[HIMSfpz]", self.format):
            pattern += re.sub("%.", lambda code: _CODES[code[0]], _ANY_TIME)
        return f"(?i)^{pattern}$"


LOCAL_DATES = tuple(DateSpelling(format) for format in _FORMATS)
# These are recognised only in order to ask for the setting: the century is a guess.
SHORT_YEAR_DATES = tuple(DateSpelling(format) for format in ("%d/%m/%y", "%m/%d/%y", "%d-%b-%y"))


def read_iso(text: pa.Array) -> Normalized | None:
    """The first value proposes a type, and Arrow's cast checks the rest."""
    finite, traits = text.drop_null(), set()
    if pc.any(infinite := pc.is_in(finite, pa.array(_INFINITE))).as_py():
        finite, traits = finite.filter(pc.invert(infinite)), {"infinite"}
    if not len(finite):
        return Normalized(text, ValueStats(traits=frozenset(traits)))
    if not _ISO_START.match(first := finite[0].as_py()):
        return None
    zone = "UTC" if _ISO_ZONE.fullmatch(first) else None
    is_long = largest(pc.binary_length(finite)) > 10
    has_time = is_long and (bool(re.search("[T ]", first)) or any_match(finite, "[T ]"))
    traits |= {"zoned" if zone else "naive"} | ({"time"} if has_time else set())
    # Alone, 10234-01-12 and -123-01-12 are more likely codes than dates.
    traits |= {"sure"} if re.match(_SURE_DATE, first) or any_match(finite, _SURE_DATE) else set()
    for unit in ("ns",) if re.search(r"\.\d{7}", first) else ("us", "ns"):
        try:
            ends = pc.min_max(parse_instants(finite, pa.timestamp(unit, zone)).view(pa.int64())).as_py()
        except pa.ArrowInvalid:
            continue
        traits |= {"far"} if unit == "us" and max(map(abs, ends.values())) >= _NANOSECOND_REACH else set()
        return Normalized(text, ValueStats(scale=9 if unit == "ns" else 6, traits=frozenset(traits)))
    return None


def date_type(stats: ValueStats) -> pa.DataType | None:
    """None if no one type holds all the values."""
    if len(stats.traits & {"zoned", "naive"}) != 1 or (stats.scale > 6 and "far" in stats.traits):
        return None
    if "time" not in stats.traits:
        return pa.date32() if "sure" in stats.traits else None
    return pa.timestamp("ns" if stats.scale > 6 else "us", "UTC" if "zoned" in stats.traits else None)


def _as_iso(parts: dict[str, pa.Array]) -> pa.Array:
    """Rebuild the values in ISO 8601. Arrow's strptime has no %f, and takes no optional parts such as a time."""

    def padded(digits: pa.Array) -> pa.Array:
        return pc.utf8_lpad(digits.cast(pa.string()), 2, "0")

    nothing = pa.repeat("", len(parts["d"]))
    year, month = parts.get("Y"), parts.get("m")
    if year is None:
        year = concat(pc.if_else(pc.less(parts["y"], "69"), "20", "19"), parts["y"])
    if month is None:
        starts = pa.array(["", *(name[:3] for name in _MONTHS)])
        month = pc.index_in(pc.utf8_slice_codeunits(pc.ascii_lower(parts["b"]), 0, 3), starts)
    hour, minute, second, fraction, half, zone = (parts.get(code, nothing) for code in "HMSfpz")
    hours, half = padded(hour).cast(pa.int32()), pc.ascii_upper(half)
    hours = pc.if_else(pc.and_(pc.equal(half, "AM"), pc.equal(hours, 12)), 0, hours)
    hours = pc.if_else(pc.and_(pc.equal(half, "PM"), pc.less(hours, 12)), pc.add(hours, 12), hours)
    fraction = pc.if_else(pc.equal(fraction, ""), "", concat(".", fraction))
    zone = pc.replace_substring_regex(zone, "^[A-Za-z]+$", "Z")
    time = concat(" ", padded(hours), ":", padded(minute), ":", padded(second), fraction, zone)
    return concat(year, "-", padded(month), "-", padded(parts["d"]), pc.if_else(pc.equal(hour, ""), "", time))
