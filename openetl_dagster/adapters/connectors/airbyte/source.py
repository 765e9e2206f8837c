"""The Airbyte protocol, as the side that reads."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

from openetl_dagster.adapters.connectors.buffer import StreamBuffer
from openetl_dagster.adapters.connectors.calls import ExitError
from openetl_dagster.adapters.connectors.config import ConnectorConfig
from openetl_dagster.adapters.connectors.messages import Message
from openetl_dagster.adapters.connectors.source import ConnectorSource, Reading, Stream
from openetl_dagster.config.problems import suggest
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config

_CODES = {"config_error": ErrorCode.INVALID_CONFIG, "transient_error": ErrorCode.CONNECTION_FAILED}
# States with these only say that a full refresh has ended. Handed back, they would make the next one read nothing.
_ENDS_OF_A_REFRESH = {"__ab_no_cursor_state_message", "__ab_full_refresh_sync_complete"}


class AirbyteSource(ConnectorSource[ConnectorConfig]):
    def check(self) -> None:
        status = self._answer("check", "CONNECTION_STATUS", "connectionStatus")
        if status.get("status") != "SUCCEEDED":
            said = self.caller.quoted(status.get("message") or "it gives no reason")
            raise AdapterError(f"The check of {self.config.label} failed: {said}.", ErrorCode.CONNECTION_FAILED)

    def discover(self) -> list[Stream]:
        entries = self._answer("discover", "CATALOG", "catalog").get("streams")
        if not isinstance(entries, list) or not all(isinstance(one, dict) and one.get("name") for one in entries):
            raise AdapterError(f"The catalog of {self.config.label} is no list of streams.", ErrorCode.DOWNLOAD_FAILED)
        return [Stream(one["name"], one.get("namespace"), one.get("json_schema"), _key(one), one) for one in entries]

    def reading(self, stream: Stream, tracking_column: str | None, *, incremental: bool) -> Reading:
        entry = stream.entry
        modes, cursor = entry.get("supported_sync_modes") or ["full_refresh"], entry.get("default_cursor_field") or []
        incremental, is_fixed = incremental and "incremental" in modes, entry.get("source_defined_cursor")
        if tracking_column and cursor != [tracking_column]:
            if incremental and is_fixed:
                own = f'"{".".join(cursor)}"' if cursor else "a cursor of its own"
                raise invalid_config(f'cdc.tracking_column: "{stream.name}" always follows {own}. Write cdc: {{}}.')
            if (fields := (stream.json_schema or {}).get("properties")) and tracking_column not in fields:
                hint = suggest(tracking_column, fields)
                raise invalid_config(f'cdc.tracking_column: "{stream.name}" has no field "{tracking_column}". {hint}')
            cursor = [tracking_column]
        if incremental and not cursor and is_fixed is False:
            raise invalid_config(f'"{stream.name}" has no cursor of its own. Set cdc.tracking_column.')
        configured = {
            "stream": entry,
            "sync_mode": "incremental" if incremental or "full_refresh" not in modes else "full_refresh",
            "destination_sync_mode": "append" if incremental else "overwrite",
            "cursor_field": cursor,
            "primary_key": entry.get("source_defined_primary_key") or [],
        }
        return Reading(incremental, cursor[0] if len(cursor) == 1 else None, {"streams": [configured]})

    def fetch(self, stream: Stream, reading: Reading, state: Any, buffer: StreamBuffer) -> bool:
        files = {"--catalog": reading.catalog, **({} if state is None else {"--state": state})}
        troubles: list[AdapterError] = []
        strangers = set()
        with closing(self._messages("read", troubles, files, buffer)) as messages:
            for message in messages:
                if message["type"] == "RECORD":
                    record = message.get("record") or {}
                    if record.get("stream") == stream.name and _within(record.get("namespace"), stream):
                        buffer.add(record.get("data"))
                        if record.get("meta"):
                            self._tell_of_changes(record["meta"])
                    else:
                        strangers.add((record.get("namespace"), str(record.get("stream"))))
                elif message["type"] == "STATE" and not troubles:
                    state = _with_state(state, message.get("state") or {})
                    buffer.checkpoint(state)
        unknown = {
            f"{namespace}.{name}" if namespace else name
            for namespace, name in strangers
            if not any(one.name == name and _within(namespace, one) for one in self.streams)
        }
        self.refuse_strangers(stream, unknown, buffer)
        return False

    def _answer(self, command: str, kind: str, key: str) -> dict[str, Any]:
        answers = [message.get(key) for message in self._messages(command, []) if message["type"] == kind]
        if not answers or not isinstance(answers[-1], dict):
            problem = f"{self.config.label} printed no {kind} for {command}. Is it an Airbyte source?"
            raise AdapterError(problem, ErrorCode.DOWNLOAD_FAILED)
        return answers[-1]

    def _messages(
        self,
        command: str,
        troubles: list[AdapterError],
        files: Mapping[str, Any] | None = None,
        buffer: StreamBuffer | None = None,
    ) -> Generator[Message, None, None]:
        """Without logs and traces. It notes each error in `troubles`, and in the end raises the most telling."""
        incomplete, running = None, set[str]()
        try:
            with closing(self.caller.messages([command], files, buffer)) as messages:
                for message in messages:
                    kind = message.get("type")
                    if kind in ("RECORD", "STATE", "CATALOG", "CONNECTION_STATUS"):
                        yield message
                        continue
                    match message:
                        case {"type": "LOG", "log": {"message": text}}:
                            self.log(text)
                        case {"type": "TRACE", "trace": {"type": "ERROR"} as trace}:
                            troubles.append(self._error(trace.get("error") or {}))
                        case {"type": "TRACE", "trace": {"stream_status": {"status": "INCOMPLETE"}}} if not incomplete:
                            problem = f"{self.config.label} reported the stream as incomplete, and gave no reason."
                            troubles.append(incomplete := AdapterError(problem, ErrorCode.DOWNLOAD_FAILED))
                        case {"trace": {"stream_status": {"status": word, "stream_descriptor": {"name": name}}}}:
                            running = running - {name} if word == "COMPLETE" else running | {name}
        except ExitError as error:
            troubles.append(error)
        # A wrapper script can exit with 0 although the connector was killed.
        if running and not troubles:
            problem = f'{self.config.label} started "{min(running)}", and ended without reporting it as complete.'
            troubles.append(AdapterError(problem, ErrorCode.DOWNLOAD_FAILED))
        if troubles:
            raise next((error for error in troubles if error is not incomplete), troubles[0])

    def _error(self, said: Any) -> AdapterError:
        error = said if isinstance(said, dict) else {"message": said}
        texts = dict.fromkeys(
            self.caller.quoted(error[key]) for key in ("message", "internal_message") if error.get(key)
        )
        code = _CODES.get(str(error.get("failure_type")), ErrorCode.DOWNLOAD_FAILED)
        return AdapterError(f"{self.config.label} failed: {'. '.join(texts) or 'it gives no reason'}.", code)

    def _tell_of_changes(self, meta: dict[str, Any]) -> None:
        for change in meta.get("changes") or ():
            what = "cut short" if change.get("change") == "TRUNCATED" else "replaced by NULL"
            self.warn_once(f'{self.config.label} has {what} values of "{change.get("field")}": {change.get("reason")}.')


def _key(entry: dict[str, Any]) -> tuple[str, ...]:
    """A key within a nested object is no column."""
    paths = entry.get("source_defined_primary_key") or []
    return tuple(path[0] for path in paths) if all(len(path) == 1 for path in paths) else ()


def _within(namespace: str | None, stream: Stream) -> bool:
    return not namespace or not stream.namespace or namespace == stream.namespace


def _with_state(saved: Any, message: dict[str, Any]) -> Any:
    """The contents of the next --state file, or None."""
    match message:
        case {"type": "GLOBAL", "global": dict(shared)}:
            return [{"type": "GLOBAL", "global": shared}]
        case {"type": "STREAM", "stream": {"stream_descriptor": dict(named)} as own}:
            blob = own.get("stream_state")
            kept = [
                one
                for one in _stream_states(saved)
                if _identity(one["stream"]["stream_descriptor"]) != _identity(named)
            ]
            if blob is not None and not (isinstance(blob, dict) and any(map(blob.get, _ENDS_OF_A_REFRESH))):
                kept.append({"type": "STREAM", "stream": own})
            return kept or None
        case {"data": data}:
            return data or None
    return saved


def _stream_states(saved: Any) -> Iterator[dict[str, Any]]:
    return (one for one in (saved if isinstance(saved, list) else ()) if one.get("type") == "STREAM")


def _identity(descriptor: dict[str, Any]) -> tuple[Any, Any]:
    return descriptor.get("namespace") or None, descriptor.get("name")
