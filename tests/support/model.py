"""A language model that answers from a script, over the OpenAI and Gemini protocols, on loopback."""

import ipaddress
import json
import os
import re
import socket
import threading
from dataclasses import dataclass, field
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jsonschema
import pytest

from openetl_dagster.flows.generation import client

KEY = "sk-scripted-0123456789"
MODEL_VARIABLES = re.compile(r"^MODEL$|^OPENETL_MODEL_|_API_(KEY|BASE)$|_BASE_URL$|(?i:_proxy)$")


@dataclass(frozen=True)
class Status:
    code: int
    message: str = "scripted"


class Raw(str):
    """An answer from a server that ignores the schema."""


def op(operation_type, **keys):
    return {"operation": {"operation_type": operation_type, **keys}}


FINISH = op("finish")


def _check_strict(schema):
    """OpenAI's rules for a strict schema."""
    assert schema.keys() <= {"type", "enum", "anyOf", "items", "properties", "required", "additionalProperties"}, schema
    assert schema.keys() & {"type", "anyOf"}, schema
    if schema.get("type") == "object":
        assert schema["additionalProperties"] is False and schema["required"] == list(schema["properties"])
    parts = [*schema.get("properties", {}).values(), *schema.get("anyOf", ()), *filter(None, [schema.get("items")])]
    for part in parts:
        _check_strict(part)


def _check_allowed(answer, schema):
    """A constrained model could have said it. The script may leave out keys that have defaults."""
    if "operation" in answer:
        (schema,) = (
            variant
            for variant in schema["properties"]["operation"]["anyOf"]
            if variant["properties"]["operation_type"]["enum"] == [answer["operation"]["operation_type"]]
        )
        answer = answer["operation"]
    jsonschema.Draft202012Validator({**schema, "required": []}).validate(answer)


@dataclass
class ScriptedModel:
    url: str = ""
    script: object = ()
    # Each as the bytes that arrived.
    requests: list = field(default_factory=list)
    questions: list = field(default_factory=list)
    faults: list = field(default_factory=list)

    def says(self, *answers):
        self.script = iter(answers)

    def respond(self, path, headers, body):
        self.requests.append(body.decode())
        request = json.loads(body)
        if is_gemini := path.endswith(":generateContent"):
            self.gemini_path, key, options = path, headers["x-goog-api-key"], request["generationConfig"]
            schema = options.get("response_json_schema") or options["response_schema"]
            self.questions.append(request["contents"][-1]["parts"][0]["text"])
        elif path == "/v1/chat/completions":
            key, schema = headers["authorization"].split()[1], request["response_format"]["json_schema"]["schema"]
            assert schema["type"] == "object"
            _check_strict(schema)
            self.questions.append(request["messages"][-1]["content"])
        else:
            return 404, {"error": {"message": "no such path"}}
        answer = next(self.script) if key in (KEY, "none") else Status(401, f"Incorrect API key provided: {key}")
        if isinstance(answer, Status):
            return answer.code, {"error": {"message": answer.message}}
        if not isinstance(answer, Raw):
            _check_allowed(answer, schema)
            answer = json.dumps(answer)
        if is_gemini:
            candidate = {"content": {"role": "model", "parts": [{"text": answer}]}, "finishReason": "STOP"}
            usage = {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2}
            return 200, {"candidates": [candidate], "usageMetadata": usage}
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer}}
        return 200, {"id": "1", "object": "chat.completion", "created": 0, "model": "scripted", "choices": [choice]}


def _handler(model):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                body = self.rfile.read(int(self.headers["content-length"]))
                status, reply = model.respond(self.path, self.headers, body)
            except Exception as error:
                model.faults.append(error)
                status, reply = 400, {"error": {"message": repr(error)}}
            content = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    return Handler


@pytest.fixture
def no_hosted_model(monkeypatch):
    """Takes away the developer's keys, and fails a test that looks up any host but this one."""
    for name in filter(MODEL_VARIABLES.search, list(os.environ)):
        monkeypatch.delenv(name)
    asked, resolve = [], socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host != "localhost" and not (re.fullmatch(r"[\d.:]+", str(host)) and ipaddress.ip_address(host).is_loopback):
            asked.append(host)
            raise socket.gaierror(f"tests may not reach {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    yield
    assert not asked


@pytest.fixture
def model(no_hosted_model, monkeypatch):
    scripted = ScriptedModel()
    for name in ("OUTAGES", "RATE_LIMITS"):
        quick = getattr(client, name).model_copy(update={"retry_interval": timedelta(0)})
        monkeypatch.setattr(client, name, quick)
    with ThreadingHTTPServer(("127.0.0.1", 0), _handler(scripted)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        scripted.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("MODEL", "scripted")
        monkeypatch.setenv("OPENAI_API_BASE", f"{scripted.url}/v1")
        yield scripted
        server.shutdown()
    assert not scripted.faults
