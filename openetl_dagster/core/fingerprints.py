"""Short hashes of settings. They are stored, so what goes into each must never change."""

import hashlib
import re
from typing import Any

import orjson


def fingerprint(*things: Any) -> str:
    return hashlib.sha256(orjson.dumps(things, default=str, option=orjson.OPT_SORT_KEYS)).hexdigest()[:24]


def server_of(credentials: Any) -> list[str]:
    """Where the vault points, without who logs in."""
    parts = (str(getattr(credentials, name, None)) for name in ("url", "host", "port", "database"))
    return [re.sub(r"//\S*@|\b(password|user)=('(\\.|[^'])*'|[^\s&]*)", "", part) for part in parts]


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
