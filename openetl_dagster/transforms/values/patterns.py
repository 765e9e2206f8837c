"""JavaScript's regular expressions. Arrow's RE2 runs those that mean the same there, and `regex` the others."""

import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from time import monotonic

import pyarrow as pa
import pyarrow.compute as pc
import regex

from openetl_dagster.transforms.values import NO_TEXT
from openetl_dagster.types.errors import invalid_config

WHITESPACE = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200B)))
SECONDS_A_VALUE = 2

_ESCAPE = (
    r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u[\da-fA-F]{4}|\\x[\da-fA-F]{2}|\\c[A-Za-z]|\\0[0-7]{0,2}"
    r"|\\[upP]\{[\w=]+\}|\\."
)
_TOKEN = re.compile(
    rf"\[(?:\\.|[^\]\\])*\]|\\k<\w+>|\\[1-9]\d*|{_ESCAPE}|\(\?(?:<?[=!]|P?<\w+>|i?:|i\))|\{{\d+(?:,\d*)?\}}|.", re.S
)
_MEMBER = re.compile(rf"{_ESCAPE}|.", re.S)
_REFERENCE = re.compile(r"(\$(?:[$&`']|\d\d?|<[^>]*>))")
_CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "b": "\b"}
_LAST = 0x10FFFF
_SETS = {"d": "0123456789", "s": WHITESPACE, "w": "".join(re.findall(r"\w", "".join(map(chr, range(128)))))}
# For each assertion, its spelling in `regex`, where \b and $ have other meanings.
_ASSERTIONS = {"^": r"\A", "$": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?!(?a:\b))"}

Rewrite = Callable[[pa.Array], pa.Array]


class Pattern:
    """Raises ValueError for text that is no regular expression."""

    def __init__(self, source: str) -> None:
        tokens = _TOKEN.findall(source)
        openings = [token for token in tokens if _captures(token)]
        self._groups = len(openings)
        self._names = {token[:-1].partition("<")[2]: n for n, token in enumerate(openings, 1) if token != "("}
        numbers = iter(range(1, self._groups + 1))
        parts = [f"(?P<g{next(numbers)}>" if _captures(token) else self._translate(token) for token in tokens]
        try:
            self._compiled = regex.compile("".join(_ASSERTIONS.get(part, part) for part in parts))
            bare = regex.compile("".join("(?:)" if part in _ASSERTIONS else part for part in parts))
        except regex.error as error:
            raise ValueError(f"not a valid regular expression: {error.msg}") from None  # type: ignore[attr-defined]
        self._re2 = "".join(parts)
        # RE2 skips an empty match that follows another match.
        self._vectorised = _suits_re2(self._re2) and not bare.match("")

    def replacer(self, template: str) -> Rewrite:
        pieces = self._pieces(template)
        if self._vectorised and all(isinstance(piece, str) or 0 <= piece <= 9 for piece in pieces):
            rewrite = "".join(p.replace("\\", "\\\\") if isinstance(p, str) else f"\\{p}" for p in pieces)
            return partial(pc.replace_substring_regex, pattern=self._re2, replacement=rewrite)
        return partial(_each, partial(self._replace_all, pieces))

    def extract(self, text: pa.Array) -> pa.Array:
        """The first match's first group or, if that is empty, the whole match."""
        if not self._vectorised:
            return _each(self._first, text)
        whole, *groups = pc.extract_regex(text, f"(?P<g0>{self._re2})").flatten()
        return pc.coalesce(pc.if_else(pc.equal(groups[0], ""), NO_TEXT, groups[0]), whole) if groups else whole

    def _replace_all(self, pieces: list[str | int], value: str) -> str:
        """Unlike `sub`, and like JavaScript, it moves on after an empty match."""
        parts, copied, start, deadline = [], 0, 0, monotonic() + SECONDS_A_VALUE
        while start <= len(value):
            if not (match := self._compiled.search(value, start, timeout=max(deadline - monotonic(), 1e-3))):
                break
            parts.append(value[copied : match.start()])
            parts += [piece if isinstance(piece, str) else _part(match, piece) for piece in pieces]
            copied, start = match.end(), match.end() + (not match[0])
        return "".join(parts) + value[copied:]

    def _first(self, value: str) -> str | None:
        match = self._compiled.search(value, timeout=SECONDS_A_VALUE)
        return (match[min(self._groups, 1)] or match[0]) if match else None

    def _translate(self, token: str) -> str:
        if token == "[":
            raise ValueError("not a valid regular expression: a [ is not closed")
        if token.startswith("["):
            return _character_class(token[1:-1])
        if token == ".":
            return _character_class("^\n\r\u2028\u2029")
        if re.match(r"\\(k<|[1-9])", token):
            number = self._names.get(token[3:-1], 0) if token[1] == "k" else int(token[1:])
            if not 1 <= number <= self._groups:
                raise ValueError(f"not a valid regular expression: {token} names no group")
            # A reference to a group that took no part matches the empty text.
            return f"(?({number})\\g<{number}>)"
        if token in _ASSERTIONS or token[0] in "()|*+?" or (token[0] == "{" and len(token) > 1):
            return token
        return f"[{members}]" if (members := _set(token)) else _escaped(_character(token))

    def _pieces(self, template: str) -> list[str | int]:
        """The template as text and group numbers. -1 stands for the text before the match, and -2 for that after."""
        fixed: dict[str, str | int] = {"$$": "$", "$&": 0, "$`": -1, "$'": -2}
        pieces: list[str | int] = []
        for part in _REFERENCE.split(template):
            if not _REFERENCE.fullmatch(part) or part in fixed:
                pieces.append(fixed.get(part, part))
            elif part[1] == "<":
                if self._names and part[2:-1] not in self._names:
                    raise ValueError(f"{part} names no group of the pattern")
                pieces.append(self._names.get(part[2:-1], part))
            elif 1 <= int(part[1:]) <= self._groups:
                pieces.append(int(part[1:]))
            else:
                pieces += [int(part[1]), part[2:]] if 1 <= int(part[1]) <= self._groups else [part]
        return pieces


def _captures(token: str) -> bool:
    return token == "(" or (token.startswith("(?") and token.endswith(">"))


def _suits_re2(pattern: str) -> bool:
    try:
        pc.match_substring_regex(pa.array([""]), pattern)
    except pa.ArrowInvalid:
        return False
    return True


def _character_class(body: str) -> str:
    if body in ("", "^"):
        return f"[{'' if body else '^'}{_span(0, _LAST)}]"
    tokens, members = _MEMBER.findall(body.removeprefix("^")), []
    while tokens:
        first = tokens.pop(0)
        if len(tokens) > 1 and tokens[0] == "-" and not _set(first) and not _set(tokens[1]):
            members.append(_span(ord(_character(first)), ord(_character(tokens[1]))))
            del tokens[:2]
        else:
            members.append(_set(first) or _escaped(_character(first)))
    return f"[{'^' * body.startswith('^')}{''.join(members)}]"


def _set(token: str) -> str:
    """The members of a class such as \\d, written out, since the two engines define them differently."""
    if token.startswith((r"\p{", r"\P{")):
        return token
    if not token.startswith("\\") or (characters := _SETS.get(token[1:].lower())) is None:
        return ""
    if token.islower():
        return "".join(map(_escaped, characters))
    edges = [-1, *sorted(map(ord, characters)), _LAST + 1]
    return "".join(_span(low + 1, high - 1) for low, high in pairwise(edges) if high - low > 1)


def _character(token: str) -> str:
    if len(token) == 1 and token != "\\":
        return token
    letter, rest = token[1:2], token[2:]
    if letter in ("u", "x") and rest:
        units = "".join(chr(int(code.strip("{}"), 16)) for code in rest.split(r"\u"))
        return units.encode("utf-16", "surrogatepass").decode("utf-16")
    if letter == "c" and rest:
        return chr(ord(rest) % 32)
    if letter == "0":
        return chr(int(token[1:], 8))
    if not letter or (letter.isascii() and letter.isalnum() and letter not in _CONTROLS):
        raise ValueError(f"not a valid regular expression: {token} has no meaning in JavaScript's syntax")
    return _CONTROLS.get(letter, letter)


def _escaped(character: str) -> str:
    return f"\\x{ord(character):02x}" if character.isascii() and not character.isalpha() else character


def _span(low: int, high: int) -> str:
    return f"{_escaped(chr(low))}-{_escaped(chr(high))}"


def _part(match: regex.Match[str], number: int) -> str:
    if number >= 0:
        return match[number] or ""
    return match.string[: match.start()] if number == -1 else match.string[match.end() :]


def _each(convert: Callable[[str], str | None], text: pa.Array) -> pa.Array:
    try:
        return pa.array([None if value is None else convert(value) for value in text.to_pylist()], pa.string())
    except TimeoutError:
        raise invalid_config(
            f"the regular expression took more than {SECONDS_A_VALUE} seconds on one value. "
            "Write it without a repeat inside a repeat, or without lookarounds and back references."
        ) from None
