"""Writes the protocol's messages, one to a line."""

import threading
import time
from typing import Any, BinaryIO

from openetl_dagster.config.problems import ConfigError
from openetl_dagster.config.secrets import redact
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.errors import AdapterError, ErrorCode
from openetl_dagster.types.records import dumps

_USERS_FAULT = (ErrorCode.INVALID_CONFIG, ErrorCode.AUTHENTICATION_FAILED, ErrorCode.NOT_FOUND)


class Output(Observer):
    def __init__(self, sink: BinaryIO) -> None:
        self._sink, self._lock = sink, threading.Lock()

    def send(self, kind: str, key: str, body: dict[str, Any]) -> None:
        self.write(dumps({"type": kind, key: body}).encode() + b"\n")

    def write(self, lines: bytes) -> None:
        with self._lock:
            self._sink.write(lines)
            self._sink.flush()

    def info(self, message: str) -> None:
        self.send("LOG", "log", {"level": "INFO", "message": redact(message)})

    def warning(self, message: str) -> None:
        self.send("LOG", "log", {"level": "WARN", "message": redact(message)})

    def trace(self, kind: str, body: dict[str, Any]) -> None:
        self.send("TRACE", "trace", {"type": kind, "emitted_at": _now(), kind.lower(): body})

    def control(self, config: dict[str, Any]) -> None:
        body = {"type": "CONNECTOR_CONFIG", "emitted_at": _now(), "connectorConfig": {"config": config}}
        self.send("CONTROL", "control", body)

    def error(self, error: Exception, stream: str | None = None) -> None:
        kind = "transient_error" if isinstance(error, AdapterError) and error.retryable else "system_error"
        if isinstance(error, ConfigError) or (isinstance(error, AdapterError) and error.code in _USERS_FAULT):
            kind = "config_error"
        about = {} if stream is None else {"stream_descriptor": {"name": stream}}
        self.trace("ERROR", {"message": explain(error), "failure_type": kind, **about})


class StreamOutput:
    def __init__(self, output: Output, name: str) -> None:
        self._output, self._name = output, name
        self._is_running = False
        self._state: dict[str, Any] | None = None
        self.since_state = 0

    def status(self, status: str) -> None:
        self._output.trace("STREAM_STATUS", {"stream_descriptor": {"name": self._name}, "status": status})

    def estimate(self, rows: int | None) -> None:
        if rows is not None:
            self._output.trace("ESTIMATE", {"name": self._name, "type": "STREAM", "row_estimate": rows})

    def records(self, objects: list[bytes]) -> None:
        if not objects:
            return
        self._run()
        head = f'{{"type":"RECORD","record":{{"stream":{dumps(self._name)},"emitted_at":{_now()},"data":'.encode()
        self._output.write(head + (b"}}\n" + head).join(objects) + b"}}\n")
        self.since_state += len(objects)

    def state(self, state: dict[str, Any], *, is_last: bool = False) -> None:
        """Airbyte refuses a state that equals the previous state."""
        if state == self._state and not (is_last and self.since_state):
            return
        self._run()
        shown = state | {"complete": True} if state == self._state else state
        stream = {"stream_descriptor": {"name": self._name}, "stream_state": shown}
        stats = {"recordCount": float(self.since_state)}
        self._output.send("STATE", "state", {"type": "STREAM", "stream": stream, "sourceStats": stats})
        self._state, self.since_state = state, 0

    def _run(self) -> None:
        if not self._is_running:
            self._is_running = True
            self.status("RUNNING")


def explain(error: Exception) -> str:
    if isinstance(error, AdapterError | ConfigError):
        return redact(str(error))
    # A library's own text may quote a row.
    return f"Unexpected {type(error).__name__}. --debug shows where."


def _now() -> int:
    return time.time_ns() // 10**6
