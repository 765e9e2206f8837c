"""The methods of text, and the lists that `split` gives."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import polars as pl

from openetl_dagster.transforms.lambdas.dtypes import BOOL, INT, TEXT, TEXT_LIST, WHOLE
from openetl_dagster.transforms.lambdas.numbers import beyond
from openetl_dagster.transforms.lambdas.values import Attempt, BadRowError, Kernel, Overloads, exact

MAX_GROWTH = 10_000_000
MAX_PADDING = 10_000
END = sys.maxsize
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
_CASES: dict[str, Callable[[pl.Series], pl.Series]] = {
    "lower": lambda a: a.str.to_lowercase(),
    "casefold": lambda a: a.str.to_lowercase(),
    "upper": lambda a: a.str.to_uppercase(),
    "title": lambda a: a.str.to_titlecase(),
    "capitalize": lambda a: a.str.head(1).str.to_uppercase() + a.str.slice(1).str.to_lowercase(),
}
_CLASSES = {
    **dict.fromkeys(("isdecimal", "isdigit", "isnumeric"), "^[0-9]+$"),
    "isalnum": "^[0-9A-Za-z]+$",
    "isalpha": "^[A-Za-z]+$",
    "islower": "^[^A-Z]*[a-z][^A-Z]*$",
    "isupper": "^[^a-z]*[A-Z][^a-z]*$",
    "isspace": r"^[\t-\r\x1c- ]+$",
}
_RESULTS: dict[str, pl.DataType] = {
    **dict.fromkeys((*_CLASSES, "startswith", "endswith"), BOOL),
    **dict.fromkeys(("count", "find", "rfind"), INT),
    **dict.fromkeys(("split", "rsplit"), TEXT_LIST),
}


def _on_ascii(vectorised: Callable[[pl.Series], pl.Series]) -> Callable[[pl.Series], Attempt]:
    """Polars and Python follow different versions of Unicode."""
    return lambda a: (vectorised(a), a.str.len_bytes() != a.str.len_chars())


def _check_growth(added: int, most: int = MAX_PADDING) -> None:
    if added > most:
        raise BadRowError(f"adds more than {most:,} characters to a value")


def _python_method(name: str) -> Callable[..., Any]:
    def replace(text: str, old: str, new: str, *count: int) -> str:
        _check_growth(text.count(old) * (len(new) - len(old)), MAX_GROWTH)
        return text.replace(old, new, *count)

    def pad(text: str, width: int, *fill: str) -> Any:
        _check_growth(width - len(text))
        return getattr(text, name)(width, *fill)

    if name in ("center", "ljust", "rjust", "zfill"):
        return pad
    return replace if name == "replace" else getattr(str, name)


def _accepts(name: str, arguments: tuple[Any, ...]) -> bool:
    try:
        _python_method(name)("", *arguments)
    except (TypeError, ValueError, BadRowError):
        return False
    return True


def fixed_method(name: str, arguments: tuple[Any, ...]) -> Overloads:
    """A method whose arguments are the same for all rows."""
    method = _python_method(name)

    def overloads(type_: pl.DataType) -> Kernel | None:
        if type_ != TEXT or not _accepts(name, arguments):
            return None
        return Kernel(_RESULTS.get(name, TEXT), lambda text: method(text, *arguments), _vectorised(name, arguments))

    return overloads


def _vectorised(name: str, arguments: tuple[Any, ...]) -> Callable[[pl.Series], Attempt] | None:
    match name, arguments:
        case _ if name in _CASES:
            return _on_ascii(_CASES[name])
        case _ if name in _CLASSES:
            return _on_ascii(lambda a: a.str.contains(_CLASSES[name]))
        case "strip" | "lstrip" | "rstrip", _ if arguments != ("",):
            strip = {"strip": "strip_chars", "lstrip": "strip_chars_start", "rstrip": "strip_chars_end"}[name]
            characters = arguments[0] if any(arguments) else _SPACES
            return exact(lambda a: getattr(a.str, strip)(characters))
        case "removeprefix", (prefix,):
            return exact(lambda a: a.str.strip_prefix(prefix))
        case "removesuffix", (suffix,):
            return exact(lambda a: a.str.strip_suffix(suffix))
        case "startswith", (str(prefix),):
            return exact(lambda a: a.str.starts_with(prefix))
        case "endswith", (str(suffix),):
            return exact(lambda a: a.str.ends_with(suffix))
        case "replace", (old, new) if old:
            return lambda a: _replace(a, old, new)
        case "split", (str(separator),):
            return exact(lambda a: a.str.split(separator))
        case "split", () | (None,):
            return exact(lambda a: a.str.extract_all(f"[^{_SPACES}]+"))
        case "count", (part,) if part:
            return exact(lambda a: a.str.count_matches(part, literal=True).cast(INT))
        case "find", (part,) if part:
            return _on_ascii(lambda a: a.str.find(part, literal=True).cast(INT).fill_null(-1))
        case "zfill", (width,) if width >= 0:
            return lambda a: (a.str.pad_start(int(width), "0"), a.str.contains("^[-+]"))
        case "rjust" | "ljust", (width, *fill) if width >= 0:
            pad = "pad_start" if name == "rjust" else "pad_end"
            return exact(lambda a: getattr(a.str, pad)(int(width), *fill))
    return None


def _replace(texts: pl.Series, old: str, new: str) -> Attempt:
    if len(new) <= len(old):
        return texts.str.replace_all(old, new, literal=True), None
    is_long = texts.str.len_bytes() > MAX_GROWTH // len(new)
    return texts.zip_with(~is_long, pl.Series([""])).str.replace_all(old, new, literal=True), is_long


def varying_method(name: str) -> Overloads:
    """A method with an argument that comes from the row."""
    samples: dict[pl.DataType, object] = {TEXT: "a", INT: 1, BOOL: True}

    def overloads(type_: pl.DataType, *others: pl.DataType) -> Kernel | None:
        if type_ != TEXT or not _accepts(name, tuple(samples.get(other, 0.5) for other in others)):
            return None
        return Kernel(_RESULTS.get(name, TEXT), _python_method(name), None, "got an argument that it cannot take")

    return overloads


def arithmetic(python: Callable[[Any, Any], Any], left: pl.DataType, right: pl.DataType) -> Kernel | None:
    def repeat(a: Any, b: Any) -> Any:
        _check_growth(len(a) * (b - 1) if isinstance(a, str) else len(b) * (a - 1))
        return a * b

    if python is operator.add and left == right == TEXT:
        return Kernel(TEXT, python, exact(python))
    if python is operator.mul and ((left == TEXT and right in WHOLE) or (left in WHOLE and right == TEXT)):
        return Kernel(TEXT, repeat)
    return None


def joining(separator: str) -> Overloads:
    """Joins separate operands, such as the parts of an f-string."""

    def vectorised(*parts: pl.Series) -> pl.Series:
        return pl.select(pl.concat_str(map(pl.lit, parts), separator=separator)).to_series()

    kernel = Kernel(TEXT, lambda *parts: separator.join(parts), exact(vectorised))
    return lambda *types: kernel if all(type_ == TEXT for type_ in types) else None


def joining_list(separator: str) -> Overloads:
    kernel = Kernel(TEXT, separator.join, exact(lambda a: a.list.join(separator)))
    return lambda type_: kernel if type_ == TEXT_LIST else None


def _lengths(values: pl.Series) -> pl.Series:
    return (values.str.len_chars() if values.dtype == TEXT else values.list.len()).cast(INT)


def _slice(values: pl.Series, offset: Any, length: Any) -> pl.Series:
    return (values.str if values.dtype == TEXT else values.list).slice(offset, length)


def length(type_: pl.DataType) -> Kernel | None:
    return Kernel(INT, len, exact(_lengths)) if type_ in (TEXT, TEXT_LIST) else None


def indexing(type_: pl.DataType, index_type: pl.DataType) -> Kernel | None:
    def vectorised(values: pl.Series, index: pl.Series) -> Attempt:
        index, size = index.cast(INT), _lengths(values)
        outside = (index >= size) | (index < -size)
        index = index.clip(-(2**31), 2**31) if beyond(index, 2**31) is not None else index
        item = _slice(values, pl.lit(index), 1) if type_ == TEXT else values.list.get(index, null_on_oob=True)
        return item, outside

    if type_ not in (TEXT, TEXT_LIST) or index_type not in WHOLE:
        return None
    return Kernel(TEXT, operator.getitem, vectorised, "has an index out of range")


def slicing(type_: pl.DataType, *bounds: pl.DataType) -> Kernel | None:
    """`values[start:stop]`."""

    def vectorised(values: pl.Series, *ends: pl.Series) -> pl.Series:
        size = pl.lit(_lengths(values))
        start, stop = (
            pl.when(end < 0).then(end + size).otherwise(end).clip(0, size).fill_null(0)
            for end in (pl.lit(end.cast(INT)) for end in ends)
        )
        return _slice(values, start, (stop - start).clip(0))

    if type_ not in (TEXT, TEXT_LIST) or any(bound not in WHOLE for bound in bounds):
        return None
    return Kernel(type_, lambda values, start, stop: values[start:stop], exact(vectorised))


def fixed_slicing(start: int | None, stop: int | None, step: int | None) -> Overloads:
    def overloads(type_: pl.DataType) -> Kernel | None:
        if type_ not in (TEXT, TEXT_LIST) or step == 0:
            return None
        vectorised = None
        first = start or 0
        if step in (None, 1) and abs(first) < 2**31 and abs(stop or 0) < 2**31:
            if stop is None or (first >= 0 and stop >= 0):
                vectorised = exact(lambda a: _slice(a, first, None if stop is None else max(stop - first, 0)))
            elif type_ == TEXT and first >= 0:
                vectorised = exact(lambda a: a.str.head(stop).str.slice(first))
        return Kernel(type_, operator.itemgetter(slice(start, stop, step)), vectorised)

    return overloads
