"""Errors in a configuration, with their file, line and key."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches

from openetl_dagster.config.secrets import redact

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Problem:
    message: str
    file: str | None = None
    line: int | None = None
    key: KeyPath = ()

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.key).lstrip(".")
        return redact(": ".join(part for part in (place, key, self.message) if part))


class ConfigError(Exception):
    """A configuration or vault that cannot be used. Holds every problem that was found."""

    def __init__(self, problems: Sequence[Problem] | str) -> None:
        self.problems = [Problem(problems)] if isinstance(problems, str) else list(dict.fromkeys(problems))
        super().__init__("\n".join(map(str, self.problems)))


@contextmanager
def as_config_error(prefix: str = "") -> Iterator[None]:
    """Turns a ValueError about something that the user typed into a ConfigError."""
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{prefix}{error}") from None


def suggest(name: str, known: Iterable[str], label: str = "Available") -> str:
    """The end of a message about an unknown name: the nearest match, or else the known names."""
    names = list(known)
    folded = {candidate.casefold(): candidate for candidate in names}
    if close := get_close_matches(name.casefold(), folded, n=1):
        return f'Did you mean "{folded[close[0]]}"?'
    if not names:
        return f"{label}: none."
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return f"{label}: {', '.join(names[:20])}{more}."
