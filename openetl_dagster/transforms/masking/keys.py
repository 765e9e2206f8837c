"""A mask's key, and what is derived from it."""

import hashlib
import re
from functools import lru_cache
from typing import Annotated

from pydantic import AfterValidator

from openetl_dagster.config.secrets import remember
from openetl_dagster.types.errors import invalid_config

_UNSET_VARIABLE = re.compile(r"\$\{[A-Za-z_]\w*\}")


def _checked(key: str) -> str:
    if not key.strip():
        raise ValueError("a key cannot be empty")
    # Definitions load without secrets, and the message about the missing variable must stay readable.
    if not _UNSET_VARIABLE.search(key):
        remember(key)
    return key


Key = Annotated[str, AfterValidator(_checked)]


def key_bytes(key: str) -> bytes:
    """Raises for an unset ${VARIABLE}. Its name would be a key that every reader of the configuration knows."""
    if unset := _UNSET_VARIABLE.search(key):
        raise invalid_config(f"masking: {unset[0]} is not set; export it or add it to .env.")
    return key.encode(errors="surrogateescape")


@lru_cache(maxsize=256)
def stretch(secret: bytes, purpose: str, size: int, passes: int = 1) -> bytes:
    """scrypt, which makes each guess cost time and memory. The salt is fixed, as every run must get the same result."""
    return hashlib.scrypt(secret, salt=f"openetl {purpose}".encode(), n=2**14, r=8, p=passes, dklen=size)
