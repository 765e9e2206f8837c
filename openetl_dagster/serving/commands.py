"""The four commands of an Airbyte source."""

import json
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO, Literal

from pydantic import BaseModel

from openetl_dagster.adapters.registry import find_adapter
from openetl_dagster.config.credentials.secrets import redact
from openetl_dagster.config.loading.document import Document
from openetl_dagster.config.problems import ConfigError, suggest
from openetl_dagster.core.adapter import WILDCARD, Adapter
from openetl_dagster.serving.catalog import describe_stream
from openetl_dagster.serving.offer import Offer
from openetl_dagster.serving.output import Output, StreamOutput, explain
from openetl_dagster.serving.reading import StreamRead
from openetl_dagster.serving.spec import specification
from openetl_dagster.types.errors import AdapterError, ErrorCode


class _Named(BaseModel):
    name: str


class _ConfiguredStream(BaseModel):
    stream: _Named
    sync_mode: Literal["full_refresh", "incremental"]
    destination_sync_mode: Literal["append", "overwrite", "append_dedup", "update", "soft_delete"]
    cursor_field: list[str] | None = None


class _ConfiguredCatalog(BaseModel):
    streams: list[_ConfiguredStream]


@dataclass(frozen=True)
class Files:
    config: Path | None = None
    catalog: Path | None = None
    state: Path | None = None


def serve(adapter_id: str, command: str, files: Files, sink: BinaryIO, *, debug: bool = False) -> bool:
    """Gives whether it went well. Whatever goes wrong becomes a message."""
    output = Output(sink)

    def report(error: Exception, stream: str | None = None) -> None:
        if isinstance(error, BrokenPipeError):
            raise error
        if debug:
            sys.stderr.write(redact("".join(traceback.format_tb(error.__traceback__))))
        output.error(error, stream)

    # What a library prints must not get between the messages.
    with redirect_stdout(sys.stderr):
        try:
            adapter = _adapter(adapter_id)
            if command == "spec":
                output.send("SPEC", "spec", specification(adapter))
            elif command == "check":
                output.send("CONNECTION_STATUS", "connectionStatus", _check(adapter, files, output))
            elif command == "discover":
                output.send("CATALOG", "catalog", {"streams": _discover(_offer(adapter, files, output))})
            else:
                return _read(_offer(adapter, files, output), files, output, report)
        except Exception as error:
            report(error)
            return False
    return True


def _adapter(adapter_id: str) -> Adapter:
    try:
        adapter = find_adapter(adapter_id)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if "download" not in adapter.actions:
        raise ConfigError(f"{adapter.id} cannot be a source.")
    return adapter


def _offer(adapter: Adapter, files: Files, output: Output) -> Offer:
    flat = _load(files.config, "--config")
    if not isinstance(flat, dict):
        raise ConfigError("--config: expected one JSON object.")

    def rotated(tokens: dict[str, Any]) -> None:
        if tokens.get("refresh_token") not in (None, flat.get("refresh_token")):
            flat.update(tokens)
            output.control(flat)

    return Offer(adapter, flat, output, rotated)


def _check(adapter: Adapter, files: Files, output: Output) -> dict[str, str]:
    try:
        offer = _offer(adapter, files, output)
        first = offer.written[0]
        with offer.opened(offer.plan(first)) as source:
            source.check()
            for side in offer.written:
                if side.endpoint == first.endpoint and WILDCARD not in side.table:
                    source.require([side.table])
    except (AdapterError, ConfigError) as error:
        return {"status": "FAILED", "message": explain(error)}
    return {"status": "SUCCEEDED"}


def _discover(offer: Offer) -> list[dict[str, Any]]:
    """A table or endpoint that this login may not read does not hide the others."""
    streams, errors = [], []
    for name, side in offer.streams.items():
        try:
            streams.append(describe_stream(offer, name, side))
        except AdapterError as error:
            if error.retryable:
                raise
            errors.append(error)
            offer.observer.warning(f'"{name}" is left out: {error}')
    if errors and not streams:
        raise errors[0]
    return streams


def _read(offer: Offer, files: Files, output: Output, report: Callable[[Exception, str], None]) -> bool:
    catalog = Document({}, Path.cwd(), "--catalog").parse(_ConfiguredCatalog, _load(files.catalog, "--catalog"), ())
    states, offered, is_whole = _states(files.state), offer.streams, True
    for configured in catalog.streams:
        name = configured.stream.name
        out = StreamOutput(output, name)
        out.status("STARTED")
        try:
            if name not in offered:
                raise AdapterError(f'There is no stream "{name}". {suggest(name, offered)}', ErrorCode.NOT_FOUND)
            reading = StreamRead(offer, name, offered[name], out)
            if configured.sync_mode == "incremental":
                reading.changes(configured.cursor_field or [], states.get(name, {}))
            else:
                reading.everything()
        except Exception as error:
            report(error, name)
            out.status("INCOMPLETE")
            is_whole = False
        else:
            out.status("COMPLETE")
    return is_whole


def _states(path: Path | None) -> dict[str, dict[str, Any]]:
    states = {}
    saved = _load(path, "--state") if path else None
    for one in (saved if isinstance(saved, list) else [saved]) if saved else ():
        match one:
            case {"stream": {"stream_descriptor": {"name": str(name)}} as own} if isinstance(
                state := own.get("stream_state") or {}, dict
            ):
                states[name] = state
            case _:
                raise ConfigError("--state: expected a list of per-stream states. Clear the connection's state.")
    return states


def _load(path: Path | None, option: str) -> Any:
    if path is None:
        raise ConfigError(f"This command needs {option}.")
    try:
        # JSON's own reader knows the encodings that editors save.
        return json.loads(path.read_bytes(), parse_float=Decimal)
    except OSError as error:
        raise ConfigError(f"{option}: {path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        where = f", at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise ConfigError(f"{option}: {path} is not valid JSON{where}.") from None
