"""Finds the records and any error in a reply, under the names that APIs commonly use."""

import re
from typing import Any

from openetl_dagster.adapters.api.network.messages import ABSENT, dig
from openetl_dagster.formats.envelopes import data_among, is_envelope
from openetl_dagster.types.errors import invalid_config
from openetl_dagster.types.records import dumps

_USUAL_ERRORS = ("error", "errors")
# Matches names that are in lower case and have only letters and digits.
_READ_ERRORS = re.compile(r"errors?|errormessages?|exception|fault|incompleteresults|timedout")
_FAILED = ("error", "fail", "failed", "failure")
_NO_ERROR = ("ok", "success", "0", "false", "none", "null", "no error")
_NO_RECORDS = re.compile(
    r"_?(errors|warnings|messages|notices|links?|included|facets|columns|fields|sort|filters?|meta(data)?|pageable)",
    re.IGNORECASE,
)


def failure_in(item: Any, path: str | None) -> str | None:
    """The error message in a reply or in one of its items. `path` is `config.error`."""
    if not isinstance(item, dict):
        return None
    for one in [path] if path else _USUAL_ERRORS:
        if (value := dig(item, one)) and value is not ABSENT:
            return value if isinstance(value, str) else dumps(value)
    status = item.get("status")
    is_refusal = status in ("error", "ERROR") or (type(status) is int and 400 <= status < 600)
    failed = is_refusal or False in (item.get("ok"), item.get("success"))
    return str(item.get("message") or "it failed") if failed and not path else None


def failed_read_in(body: dict[str, Any], path: str | None) -> str | None:
    """Checks more names than `failure_in`, which must accept a write's reply about, say, a failed payment."""
    if (failure := failure_in(body, path)) or path:
        return failure
    for name, value in body.items():
        plain = re.sub(r"[\W_]", "", name.lower())
        has_failed = plain in ("status", "stat", "result") and isinstance(value, str) and value.lower() in _FAILED
        if has_failed or (value and _READ_ERRORS.fullmatch(plain) and str(value).lower() not in _NO_ERROR):
            return f"{name}: {dumps(value)}"
    return None


def records_path(body: Any) -> str:
    if not isinstance(body, dict):
        return ""
    data = data_among(body)
    lists = [name for name in data if isinstance(body[name], list) or (body[name] is None and len(data) == 1)]
    envelopes = [name for name in data if is_envelope(name) and isinstance(body[name], list | dict | None)]
    if len(data) == 1 and (lists or envelopes):
        return _deeper(body, data[0])
    if len(envelopes) == 1 and "id" not in body:
        return _deeper(body, envelopes[0])
    if "id" not in body and (tables := [name for name in lists if body[name] and isinstance(body[name][0], dict)]):
        message = f'Set config.records: "{tables[0]}" for that list, or "" if the whole reply is one record.'
        raise invalid_config(message)
    return ""


def other_list(body: Any, prefix: str = "") -> str | None:
    """The path of a list that looks like records."""
    for name, value in body.items() if isinstance(body, dict) else ():
        if _NO_RECORDS.fullmatch(name):
            continue
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return f"{prefix}{name}"
        if prefix.count(".") < 3 and (found := other_list(value, f"{prefix}{name}.")):
            return found
    return None


def _deeper(body: dict[str, Any], name: str) -> str:
    inner = records_path(body[name])
    return f"{name}.{inner}" if inner else name
