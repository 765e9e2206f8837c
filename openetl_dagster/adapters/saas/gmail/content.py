"""A message's headers and parts as columns."""

from base64 import urlsafe_b64decode
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.message import Message

from openetl_dagster.adapters.api.reading.paging import Record
from openetl_dagster.adapters.saas.gmail import HEADERS


def header_columns(payload: Record) -> Record:
    return {column: ", ".join(_header(payload, name)) or None for column, name in HEADERS.items()}


def attachments(payload: Record) -> list[Record]:
    files = (part for part in _parts(payload) if part.get("filename"))
    return [
        {"filename": one["filename"], "mimeType": one.get("mimeType"), "size": one["body"].get("size")} for one in files
    ]


def text_of(payload: Record, kind: str, fetch: Callable[[str], Record]) -> str | None:
    """`fetch` gives the body of a part that is too large to come with its message."""
    texts = []
    for part in _parts(payload):
        if part.get("mimeType", "").lower() == kind and not part.get("filename"):
            body = part.get("body", {})
            data = (fetch(body["attachmentId"]) if "attachmentId" in body else body).get("data", "")
            texts.append(_decoded(urlsafe_b64decode(data + "=="), part))
    return "\n".join(texts) if texts else None


def _decoded(data: bytes, part: Record) -> str:
    headers = Message()
    headers["Content-Type"] = next(iter(_header(part, "Content-Type")), "text/plain")
    declared = headers.get_content_charset("utf-8")
    # Gmail is reported to return UTF-8 whatever a part declares. Other encodings are rarely valid UTF-8 by chance.
    first = declared if data.isascii() else "utf-8"
    # A wrong charset is common in mail, and must not stop the sync of a mailbox.
    for charset in (first, declared, "cp1252"):
        with suppress(LookupError, ValueError):
            return data.decode(charset)
    return data.decode("latin-1")


def _header(part: Record, name: str) -> list[str]:
    return [one.get("value", "") for one in part.get("headers", ()) if one["name"].lower() == name.lower()]


def _parts(part: Record) -> Iterator[Record]:
    yield part
    # The text of an attached mail is not part of this mail's body.
    for inner in () if part.get("filename") else part.get("parts", ()):
        yield from _parts(inner)
