"""A connector's own config: what the user gave, under what the connector has changed since."""

import json
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from urllib.parse import quote

from openetl_dagster.adapters.connectors.config import ConnectorConfig
from openetl_dagster.config.credentials.secrets import remember
from openetl_dagster.core.fingerprints import fingerprint
from openetl_dagster.runtime.store.base import ProjectStore
from openetl_dagster.types.records import dumps, loads

Place = tuple[str, ...]
_SECRET = re.compile(r"(pass|password|passphrase|secret|token|(api|access|private).?key)$", re.IGNORECASE)
_OF_A_GRANT = re.compile("token|expir", re.IGNORECASE)
_ABSENT = object()


class Settings:
    """Updates are filed under what the user gave, so they are void once the user gives something else."""

    def __init__(self, config: ConnectorConfig, secrets: Mapping[str, Any], store: ProjectStore) -> None:
        self._store, self._turn = store, threading.Lock()
        self._given = dict(_leaves(config.settings)) | dict(_leaves(secrets))
        self.identity = fingerprint(config.command, config.package, sorted(map(repr, self._given.items())))
        # Tokens are filed under the first token alone, so a rotated one outlasts a change of other settings.
        self._grant = _tokens(self._given, r"refresh.?token$") or _tokens(self._given, r"token$")
        self._leaves = dict(self._given)
        self._names: dict[str, str] = {}
        self._note(self._given)
        for _, value in _leaves(secrets):
            if isinstance(value, str) and len(value) >= 10:
                remember(value)

    def turn(self) -> AbstractContextManager[None]:
        """A refresh token may be good for one use, so connectors that share one take turns."""
        shared = _tokens(self._given, r"refresh.?token$")
        return self._store.lock(f"connector/{shared}") if shared else nullcontext()

    def current(self) -> dict[str, Any]:
        with self._turn:
            self._leaves = dict(self._given)
            for owner in filter(None, (self.identity, self._grant)):
                stored = self._store.get(_space(owner))
                self._leaves |= {tuple(json.loads(key)): loads(text.encode()) for key, text in stored.items()}
            self._note(self._leaves)
            return _nested(self._leaves)

    def update(self, items: Mapping[str, Any]) -> None:
        """Durable when it returns."""
        with self._turn:
            changed = {place: value for place, value in _leaves(items) if self._leaves.get(place, _ABSENT) != value}
            self._note(changed)
            by_owner: dict[str, dict[str, str | None]] = {}
            for place, value in changed.items():
                owner = self._grant if self._grant and _OF_A_GRANT.search(place[-1]) else self.identity
                by_owner.setdefault(owner, {})[json.dumps(place)] = dumps(value)
            for owner, values in by_owner.items():
                self._store.put(_space(owner), values)
            self._leaves |= changed

    def hidden(self, text: str) -> str:
        """Only the connector knows which settings are secret, so each value in its text gives way to its key."""
        names = dict(self._names)
        forms = sorted(names, key=len, reverse=True)
        pattern = "|".join(re.escape(form) if len(form) >= 10 else rf"(?<!\w){re.escape(form)}(?!\w)" for form in forms)
        return re.sub(pattern, lambda found: f"<{names[found[0]]}>", text) if forms else text

    def _note(self, leaves: Mapping[Place, Any]) -> None:
        for place, value in leaves.items():
            for text in _texts(value):
                if _SECRET.search(place[-1]) and isinstance(value, str):
                    remember(text)
                forms = (text, json.dumps(text)[1:-1], repr(text)[1:-1], quote(text, safe=""), *text.splitlines())
                self._names |= {form: ".".join(place) for form in forms if len(form.strip()) >= 4}


def _space(owner: str) -> str:
    return f"connector-config/1/{owner}"


def _tokens(leaves: Mapping[Place, Any], name: str) -> str | None:
    found = [item for item in leaves.items() if re.search(name, item[0][-1], re.IGNORECASE) and item[1]]
    texts = sorted(item for item in found if isinstance(item[1], str))
    return fingerprint(texts) if texts else None


def _leaves(data: Mapping[str, Any], above: Place = ()) -> Iterator[tuple[Place, Any]]:
    for key, value in data.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def _nested(leaves: Mapping[Place, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for (*above, key), value in leaves.items():
        node = root
        for name in above:
            if not isinstance(node.get(name), dict):
                node[name] = {}
            node = node[name]
        node[key] = {} if value == {} else value
    return root


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
