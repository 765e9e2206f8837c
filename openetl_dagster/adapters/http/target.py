"""Sends rows to an API that the user has described."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from openetl_dagster.adapters.api.client import UnknownOutcomeError
from openetl_dagster.adapters.api.messages import ABSENT, Reply, dig
from openetl_dagster.adapters.api.target import ApiTarget
from openetl_dagster.adapters.http.config import HttpConfig
from openetl_dagster.core.records import dumps

_USUAL_ERRORS = ("error", "errors")


class HttpTarget(ApiTarget[HttpConfig]):
    def destination(self) -> Any:
        parts = urlsplit(self.config.url)
        return [parts.netloc, parts.path]

    def failures(self, reply: Reply, prepared: Sequence[Any]) -> Mapping[int, str] | None:
        path = self.config.results
        results = reply.get(path) if path is not None else reply.body
        if self.upload.batch_size and isinstance(results, list) and len(results) == len(prepared):
            failures = {index: error for index, item in enumerate(results) if (error := self._error(item))}
            return failures if failures or reply.status < 400 else None
        if reply.status >= 400:
            return None
        error = self._error(reply.body)
        if len(prepared) == 1 and error:
            return {0: error}
        listed = reply.body.values() if isinstance(reply.body, dict) else [reply.body]
        hidden = any(self._error(item) for items in listed if isinstance(items, list) for item in items)
        if error or reply.status == 207 or path is not None or (hidden and self.upload.batch_size):
            raise UnknownOutcomeError(
                f"The HTTP {reply.status} reply does not say which rows failed. Set config.results and config.error."
            )
        return {}

    def _error(self, item: Any) -> str | None:
        if not isinstance(item, dict):
            return None
        for path in [self.config.error] if self.config.error else _USUAL_ERRORS:
            if (value := dig(item, path)) and value is not ABSENT:
                return value if isinstance(value, str) else dumps(value)
        status = item.get("status")
        failed = False in (item.get("ok"), item.get("success")) or (type(status) is int and 400 <= status < 600)
        return str(item.get("message") or "it failed") if failed and not self.config.error else None
