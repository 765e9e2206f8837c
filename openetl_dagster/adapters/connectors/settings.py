"""A connector's own config: the user's settings, overlaid with the updates that the connector has made since."""

import json
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from urllib.parse import quote

from openetl_dagster.adapters.connectors.config import ConnectorConfig
from openetl_dagster.config.secrets import remember
from openetl_dagster.core.state import fingerprint
from openetl_dagster.runtime.store.base import ProjectStore
from openetl_dagster.types.records import dumps, loads

_Path = tuple[str, ...]
_SECRET = re.compile(r"(pass|password|passphrase|secret|token|(api|access|private).?key)$", re.IGNORECASE)
_GRANT_KEY = re.compile("token|expir", re.IGNORECASE)
_ABSENT = object()


class ConnectorSettings:
    """Updates are stored under a fingerprint of the user's settings, so they lapse when the user changes those."""

    def __init__(self, config: ConnectorConfig, secrets: Mapping[str, Any], store: ProjectStore) -> None:
        self._store, self._lock = store, threading.Lock()
        self._given = dict(_leaves(config.settings)) | dict(_leaves(secrets))
        self.identity = fingerprint(config.command, config.package, sorted(map(repr, self._given.items())))
        # Token updates are stored under the user's token alone, so that a rotated token survives other changes.
        self._grant = _tokens(self._given, r"refresh.?token$") or _tokens(self._given, r"token$")
        self._leaves = dict(self._given)
        self._names: dict[str, str] = {}
        self._remember(self._given)
        for _, value in _leaves(secrets):
            if isinstance(value, str) and len(value) >= 10:
                remember(value)

    def token_lock(self) -> AbstractContextManager[None]:
        """A refresh token may be valid only once, so connectors that share one run one at a time."""
        shared = _tokens(self._given, r"refresh.?token$")
        return self._store.lock(f"connector/{shared}") if shared else nullcontext()

    def current(self) -> dict[str, Any]:
        with self._lock:
            self._leaves = dict(self._given)
            for owner in filter(None, (self.identity, self._grant)):
                stored = self._store.get(_namespace(owner))
                self._leaves |= {tuple(json.loads(key)): loads(text.encode()) for key, text in stored.items()}
            self._remember(self._leaves)
            return _nested(self._leaves)

    def update(self, items: Mapping[str, Any]) -> None:
        """The update is durable when this returns."""
        with self._lock:
            changed = {path: value for path, value in _leaves(items) if self._leaves.get(path, _ABSENT) != value}
            self._remember(changed)
            by_owner: dict[str, dict[str, str | None]] = {}
            for path, value in changed.items():
                owner = self._grant if self._grant and _GRANT_KEY.search(path[-1]) else self.identity
                by_owner.setdefault(owner, {})[json.dumps(path)] = dumps(value)
            for owner, values in by_owner.items():
                self._store.put(_namespace(owner), values)
            self._leaves |= changed

    def redact(self, text: str) -> str:
        """Replaces each setting's value in the text with its key, since only the connector knows which are secret."""
        names = dict(self._names)
        forms = sorted(names, key=len, reverse=True)
        pattern = "|".join(re.escape(form) if len(form) >= 10 else rf"(?<!\w){re.escape(form)}(?!\w)" for form in forms)
        return re.sub(pattern, lambda found: f"<{names[found[0]]}>", text) if forms else text

    def _remember(self, leaves: Mapping[_Path, Any]) -> None:
        for path, value in leaves.items():
            for text in _texts(value):
                if _SECRET.search(path[-1]) and isinstance(value, str):
                    remember(text)
                forms = (text, json.dumps(text)[1:-1], repr(text)[1:-1], quote(text, safe=""), *text.splitlines())
                self._names |= {form: ".".join(path) for form in forms if len(form.strip()) >= 4}


def _namespace(owner: str) -> str:
    return f"connector-config/1/{owner}"


def _tokens(leaves: Mapping[_Path, Any], name: str) -> str | None:
    found = [item for item in leaves.items() if re.search(name, item[0][-1], re.IGNORECASE) and item[1]]
    texts = sorted(item for item in found if isinstance(item[1], str))
    return fingerprint(texts) if texts else None


def _leaves(data: Mapping[str, Any], above: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    for key, value in data.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def _nested(leaves: Mapping[_Path, Any]) -> dict[str, Any]:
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
