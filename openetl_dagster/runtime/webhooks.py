"""Collects a run's events, and posts them to the pipeline's webhooks: one message for each kind of event."""

import base64
import hmac
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from html import escape
from typing import Any
from urllib.parse import urlsplit

import orjson

from openetl_dagster.config.pipeline import ErrorHandling, Pipeline
from openetl_dagster.config.secrets import redact
from openetl_dagster.config.webhooks import Webhook, WebhookEvent, signing_key
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.runtime.retry import retrying
from openetl_dagster.types.errors import AdapterError, ErrorCode

FORMAT_VERSION = 1
_TIMEOUT_SECONDS, _RETRIES, _LINES, _LINE_LENGTH = 10, 3, 10, 300
_HEADLINES = {
    "complete": "synced",
    "error": "failed",
    "check_failed": "failed a check",
    "schema_change": "changed its tables or columns",
}


class Notifications:
    def __init__(self, run_id: str | None = None) -> None:
        self._run_id = run_id
        self._entries: dict[tuple[str, Webhook, WebhookEvent], list[dict[str, Any]]] = {}
        self._policy = ErrorHandling()

    def add(self, pipeline: Pipeline, event: WebhookEvent, asset: str, message: str, **details: Any) -> None:
        for webhook in pipeline.webhooks:
            if event in webhook.events and "${" not in webhook.url + (webhook.secret or ""):
                entry = {"key": asset, "message": redact(message), **details}
                self._entries.setdefault((pipeline.id, webhook, event), []).append(entry)
                self._policy = pipeline.error_handling.model_copy(update={"max_retries": _RETRIES})

    def send(self, observer: Observer) -> None:
        """Never raises, since a webhook that is down must not fail a sync that has finished."""
        entries, self._entries = self._entries, {}
        with ThreadPoolExecutor(8) as pool:
            posts = {pool.submit(self._deliver, *key, assets): key for key, assets in entries.items()}
        for post, (_, webhook, event) in posts.items():
            if error := post.exception():
                reason = error.message if isinstance(error, AdapterError) else type(error).__name__
                observer.warning(f"The webhook at {urlsplit(webhook.url).hostname} missed the {event} event: {reason}.")

    def _deliver(self, pipeline_id: str, webhook: Webhook, event: WebhookEvent, assets: list[dict[str, Any]]) -> None:
        body = {
            "version": FORMAT_VERSION,
            "type": event,
            "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
            "text": _text(pipeline_id, event, assets),
            "mrkdwn": False,
            "data": {"pipeline": pipeline_id, "run_id": self._run_id, "assets": assets},
        }
        retrying(self._policy, Observer())(_post, webhook, f"msg_{uuid.uuid4().hex}", orjson.dumps(body))


def _text(pipeline_id: str, event: WebhookEvent, assets: list[dict[str, Any]]) -> str:
    lines = [f"{asset['key']}: {asset['message']}"[:_LINE_LENGTH] for asset in assets[:_LINES]]
    more = [f"And {len(assets) - _LINES:,} more."] if len(assets) > _LINES else []
    # To Slack, <!channel> in a table's name would be a command.
    return escape("\n".join([f"Pipeline {pipeline_id} {_HEADLINES[event]}.", *lines, *more]), quote=False)


def _post(webhook: Webhook, id_: str, body: bytes) -> None:
    import requests

    headers = {"Content-Type": "application/json", "webhook-id": id_, "webhook-timestamp": str(int(time.time()))}
    if webhook.secret:
        signed = f"{id_}.{headers['webhook-timestamp']}.".encode() + body
        digest = hmac.digest(signing_key(webhook.secret), signed, "sha256")
        headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
    try:
        with requests.post(
            webhook.url, body, headers=headers, timeout=_TIMEOUT_SECONDS, allow_redirects=False, stream=True
        ) as reply:
            status = reply.status_code
    except requests.RequestException as error:
        # The error's text holds the URL, which is a secret.
        raise AdapterError(type(error).__name__, ErrorCode.CONNECTION_FAILED) from None
    if status >= 300:
        raise AdapterError(f"HTTP {status}", ErrorCode.UPLOAD_FAILED, retryable=status in (408, 429) or status >= 500)
