"""Calls the source under test, once for each distinct question, and checks the form of all that it prints."""

import io
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, redirect_stderr
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from openetl_dagster.adapters.connectors.config import ConnectorConfig
from openetl_dagster.adapters.connectors.runner import ConnectorRunner, ExitError
from openetl_dagster.adapters.connectors.settings import ConnectorSettings
from openetl_dagster.runtime.store import open_store
from openetl_dagster.serving.commands import Files, serve
from openetl_dagster.testing.acceptance.scenarios import Scenario
from openetl_dagster.types.records import dumps, loads

Findings = Iterator[str]
# Each type's key, and what its body must hold.
_FORMS: dict[str, tuple[str, dict[str, Any]]] = {
    "RECORD": ("record", {"stream": str, "data": dict, "emitted_at": int}),
    "STATE": ("state", {}),
    "LOG": ("log", {"level": str, "message": str}),
    "SPEC": ("spec", {"connectionSpecification": dict}),
    "CONNECTION_STATUS": ("connectionStatus", {"status": str}),
    "CATALOG": ("catalog", {"streams": list}),
    "TRACE": ("trace", {"type": str, "emitted_at": object}),
    "CONTROL": ("control", {"type": str, "emitted_at": object}),
}


class Advice(str):
    """A finding that Airbyte only warns of."""


class UnusableError(Exception):
    """The check cannot go on."""


@dataclass
class Transcript:
    command: str
    # Each message's type and body.
    messages: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    # Both stdout and stderr, less the config updates, which hold secrets by design.
    lines: list[str] = field(default_factory=list)
    flaws: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    crash: str | None = None

    def of(self, kind: str) -> list[dict[str, Any]]:
        return [body for found, body in self.messages if found == kind]

    def only(self, kind: str) -> dict[str, Any]:
        if len(found := self.succeeded().of(kind)) != 1:
            raise UnusableError(f"{self.command} printed {len(found)} {kind} messages, and must print one.")
        return found[0]

    def succeeded(self) -> "Transcript":
        if self.errors or self.crash:
            raise UnusableError(f"{self.command} failed: {self.errors[0] if self.errors else self.crash}")
        return self


class Subject:
    def __init__(self, command: Sequence[str], config: Path) -> None:
        self.config, self.folder, self._command = config, config.resolve().parent, tuple(command)
        self._asked: dict[str, Transcript] = {}

    def read_file(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes().removeprefix(b"\xef\xbb\xbf")
        except OSError as error:
            raise UnusableError(f"{name} cannot be read: {error.strerror}.") from None

    def load(self, name: str) -> Any:
        try:
            return loads(self.read_file(name))
        except ValueError:
            raise UnusableError(f"{name} is not valid JSON.") from None

    def ask(self, command: str, scenario: Scenario, *, again: bool = False, **files: Any) -> Transcript:
        settings = {} if command == "spec" else self.load(scenario.config_path)
        if not isinstance(settings, dict):
            raise UnusableError(f"{scenario.config_path} is no JSON object.")
        question = dumps([command, settings, files])
        if again or question not in self._asked:
            options = {f"--{name}": content for name, content in files.items()}
            self._asked[question] = self._call(command, settings, options, scenario.timeout_seconds)
        return self._asked[question]

    def _call(self, command: str, settings: dict[str, Any], files: dict[str, Any], seconds: int) -> Transcript:
        transcript, config = Transcript(command), ConnectorConfig(command=self._command, settings=settings)
        # The store keeps a token that one call rotates for the next.
        with closing(open_store(self.folder)) as store:
            patience, own = timedelta(seconds=seconds), ConnectorSettings(config, {}, store)
            caller = ConnectorRunner(config, Path.cwd(), own, patience, transcript.lines.append)
            try:
                for block in caller.blocks([command], files):
                    for line in filter(bytes.strip, block.split(b"\n")):
                        _note(transcript, line)
            except ExitError as error:
                transcript.crash = error.message
        transcript.errors = [f"{caller.quoted(text)}." for text in _errors(transcript)]
        return transcript


class ServedSubject(Subject):
    """`openetl airbyte ADAPTER` within this process, which saves a start for each of a dozen calls."""

    def __init__(self, adapter_id: str, config: Path) -> None:
        super().__init__((), config)
        self._adapter_id = adapter_id

    def _call(self, command: str, settings: dict[str, Any], files: dict[str, Any], seconds: int) -> Transcript:
        transcript, stdout, stderr = Transcript(command), io.BytesIO(), io.StringIO()
        with tempfile.TemporaryDirectory(prefix="openetl-") as folder, redirect_stderr(stderr):
            contents = {"config": settings} | {option.lstrip("-"): content for option, content in files.items()}
            for name, content in contents.items():
                Path(folder, name).write_text(dumps(content), "utf-8")
            serve(self._adapter_id, command, Files(**{name: Path(folder, name) for name in contents}), stdout)
        transcript.lines += stderr.getvalue().splitlines()
        for line in stdout.getvalue().splitlines():
            _note(transcript, line)
        transcript.errors = _errors(transcript)
        return transcript


def _errors(transcript: Transcript) -> list[str]:
    traces = [trace for trace in transcript.of("TRACE") if trace["type"] == "ERROR"]
    return [str((trace.get("error") or {}).get("message")) for trace in traces]


def _note(transcript: Transcript, line: bytes) -> None:
    try:
        message = loads(line)
        kind = message["type"]
        key, required = _FORMS[kind]
    except (ValueError, KeyError, TypeError):
        kind = None
        transcript.flaws.append(f"{transcript.command} printed a line on stdout that is no message.")
    else:
        body = message.get(key)
        if not isinstance(body, dict):
            transcript.flaws.append(f'A {kind} message has no "{key}".')
        elif wrong := [
            name for name, type_ in required.items() if name not in body or not isinstance(body[name], type_)
        ]:
            transcript.flaws.append(f'A {kind} message lacks "{wrong[0]}", or has it in the wrong type.')
        else:
            transcript.messages.append((kind, body))
    if kind != "CONTROL":
        transcript.lines.append(line.decode(errors="replace"))
