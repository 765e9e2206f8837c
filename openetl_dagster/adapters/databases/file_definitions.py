"""`TableSource.definition` for a database file, whose catalog keeps no history of changes."""

import hashlib
import re
from collections.abc import Iterable, Mapping

# A table's name, a column's name or "" for the whole table, and what the catalog says about that.
Entry = tuple[str, str, str]


def definition_fingerprints(
    entries: Iterable[Entry], views: Mapping[str, str], table: str, query: str | None
) -> dict[str, str]:
    """`views` has each view's SQL by name. A view or query gets one fingerprint, of all that its SQL refers to."""
    views = {name.lower(): sql for name, sql in views.items()}
    if (sql := query or views.get(table.lower())) is None:
        return {column: _digest(text) for name, column, text in entries if name.lower() == table.lower()}
    while named := [name for name in sorted(views) if _names(sql, name)]:
        sql = "\n".join([sql, *map(views.pop, named)])
    used = [
        (name, column, text)
        for name, column, text in entries
        if _names(sql, name) and (not column or "*" in sql or _names(sql, column))
    ]
    return {"": _digest(repr((sql, sorted(used))))}


def _names(sql: str, name: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", sql, re.IGNORECASE) is not None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
