"""The model and its limits, from the environment or `.env`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dotenv import dotenv_values

from openetl_dagster.types.errors import invalid_config

# Google points this name at its current Flash model, so it outlives any one of them.
DEFAULT_MODEL = "gemini/gemini-flash-latest"
MAX_SHARED_ROWS = 20


@dataclass(frozen=True)
class ModelSettings:
    variables: Mapping[str, str] = field(repr=False)
    max_steps: int
    max_tries: int
    # How many rows of each table the model sees.
    shared_rows: int
    timeout: int
    max_tokens: int | None

    @property
    def model(self) -> str:
        return self.variables.get("MODEL", DEFAULT_MODEL)


def read_settings(directory: Path) -> ModelSettings:
    written = dotenv_values(directory / ".env", interpolate=False)
    variables = {name: value for name, value in (*written.items(), *os.environ.items()) if value}

    def number(name: str, default: int, least: int, most: int) -> int:
        text = variables.get(name, str(default)).strip()
        if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
            raise invalid_config(f"{name} must be a whole number from {least} to {most:,}.")
        return int(text)

    return ModelSettings(
        variables,
        max_steps=number("OPENETL_MODEL_STEPS", 35, 1, 200),
        max_tries=number("OPENETL_MODEL_TRIES", 6, 1, 50),
        shared_rows=number("OPENETL_MODEL_SAMPLE_ROWS", 0, 0, MAX_SHARED_ROWS),
        timeout=number("OPENETL_MODEL_TIMEOUT", 120, 1, 3600),
        max_tokens=number("OPENETL_MODEL_TOKENS", 0, 0, 1_000_000) or None,
    )
