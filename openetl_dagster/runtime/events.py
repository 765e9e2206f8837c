"""Tells users' code what a run is doing."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any

from openetl_dagster.config.secrets import redact
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.errors import AdapterError


@dataclass
class Metrics:
    extracted_count: int = 0
    transformed_count: int = 0
    loaded_count: int = 0
    deleted_count: int = 0
    resumed_count: int = 0
    error_count: int = 0
    duration_ms: int = 0
    bytes_processed: int = 0

    def to_json(self) -> dict[str, int]:
        rate = round(self.extracted_count * 1000 / max(self.duration_ms, 1))
        return {field.name: getattr(self, field.name) for field in fields(self)} | {"avg_records_per_second": rate}


Event = dict[str, Any]


class Events(Observer):
    """Forwards to `observer` and to the pipeline's `logging` function. An error in that function fails no run."""

    def __init__(self, observer: Observer, listener: Callable[[Event], Any] | None, label: str) -> None:
        self._observer, self._listener, self._label = observer, listener, label

    def emit(self, type_: str, message: str, count: int | None = None, **more: Any) -> None:
        if self._listener is None:
            return
        now = datetime.now(UTC).isoformat()
        event = {"type": type_, "message": redact(message), "timestamp": now, "asset": self._label}
        try:
            self._listener(event | ({} if count is None else {"dataCount": count}) | more)
        except AdapterError as error:
            self._listener = None
            self._observer.warning(f"logging: {error}. It gets no more events.")

    def progress(self, rows: int, expected: int | None) -> None:
        self._observer.progress(rows, expected)

    def waiting(self, what: str) -> None:
        self._observer.waiting(what)

    def info(self, message: str) -> None:
        self._observer.info(message)
        self.emit("info", message)

    def warning(self, message: str) -> None:
        self._observer.warning(message)
        self.emit("info", message)

    def retrying(self, message: str) -> None:
        self._observer.retrying(message)
        self.emit("error", message)


class MetricsCollector:
    """A listener that keeps the events, and each asset's last metrics."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.metrics: dict[str, dict[str, int]] = {}

    def __call__(self, event: Event) -> None:
        self.events.append(event)
        if "metrics" in event:
            self.metrics[event["asset"]] = event["metrics"]
