"""The values of `${NAME}`: the environment, or else the project's .env file."""

import os
from pathlib import Path

from dotenv import dotenv_values

# Names the variables that were copied from .env into the environment. Child processes inherit the list.
_COPIES = "OPENETL_COPIED_VARIABLES"


def read_variables(directory: Path) -> dict[str, str | None]:
    written = dotenv_values(directory / ".env", interpolate=False)
    return {**written, **os.environ, **{name: written[name] for name in _copies() & written.keys()}}


def note_copies(directory: Path) -> None:
    """Dagster copies .env into the environment when it starts. Those copies must not hide a later edit of the file."""
    copied = {
        name
        for interpolate in (False, True)
        for name, value in dotenv_values(directory / ".env", interpolate=interpolate).items()
        if value is not None and os.environ.get(name) == value
    }
    if copied:
        os.environ[_COPIES] = " ".join(sorted(copied | _copies()))


def _copies() -> set[str]:
    return set(os.environ.get(_COPIES, "").split())
