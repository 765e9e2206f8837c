"""Sends a mail for each row."""

from base64 import urlsafe_b64encode
from collections.abc import Sequence
from dataclasses import replace
from email import policy
from email.errors import HeaderParseError, ObsoleteHeaderDefect
from email.header import Header
from email.message import Message
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText
from email.utils import formataddr
from typing import Any

from openetl_dagster.adapters.api.target import ApiTarget, Call, Record
from openetl_dagster.adapters.saas.gmail import GmailConfig, as_list
from openetl_dagster.types.errors import BadValueError

_ADDRESSES = {"to": "To", "cc": "Cc", "bcc": "Bcc", "from": "From", "replyTo": "Reply-To"}
_TEXTS = {"subject": "Subject", "inReplyTo": "In-Reply-To", "references": "References"}
_QUOTA_UNITS = 100
_LONGEST_LINE = 900


class GmailTarget(ApiTarget[GmailConfig]):
    created_id_path = "id"

    def prepare(self, row: Record) -> Any:
        row = super().prepare(row)
        parts = [
            MIMEText(_text(name, row[name]), kind, "utf-8")
            for name, kind in (("body", "plain"), ("html", "html"))
            if row.get(name) is not None
        ]
        if not parts:
            raise BadValueError("body", "needs a value for send-message, unless html has one.")
        mail: Message = parts[0] if len(parts) == 1 else MIMEMultipart("alternative", _subparts=parts)
        for name, header in (_ADDRESSES | _TEXTS).items():
            lines = [_line(name, value) for value in as_list(row.get(name)) if value not in (None, "")]
            if lines:
                mail[header] = _addresses(name, ", ".join(lines)) if name in _ADDRESSES else _words(" ".join(lines))
        if "To" not in mail:
            raise BadValueError("to", "holds no address.")
        raw = mail.as_bytes(policy=policy.compat32.clone(linesep="\r\n"))
        thread = {"threadId": str(row["threadId"])} if row.get("threadId") else {}
        return {"raw": urlsafe_b64encode(raw).decode(), **thread}

    def call(self, path: str, prepared: Sequence[Any]) -> Call:
        # An unknown thread makes a bad row.
        accept = (404,) if "threadId" in prepared[0] else ()
        return replace(super().call(path, prepared), cost=_QUOTA_UNITS, accept=accept)


def _text(name: str, value: Any) -> str:
    if isinstance(value, dict | list):
        raise BadValueError(name, "must be text.")
    return str(value)


def _line(name: str, value: Any) -> str:
    if (text := _text(name, value)).splitlines() != [text]:
        raise BadValueError(name, "holds a line break, which a mail's header cannot.")
    return text


def _words(text: str) -> Any:
    """Encodes text that is not plain ASCII. Text that looks encoded is encoded too, so it shows as written."""
    is_plain = text.isascii() and text.isprintable() and "=?" not in text and len(text) < _LONGEST_LINE
    return text if is_plain else Header(text, "utf-8")


def _addresses(name: str, text: str) -> str:
    try:
        header = policy.default.header_factory("To", text)
        # An initial in a name, as in "J. Doe", counts as obsolete.
        if not header.addresses or any(not isinstance(one, ObsoleteHeaderDefect) for one in header.defects):
            raise ValueError
        return ", ".join(
            formataddr((one.display_name, one.addr_spec.removesuffix(one.domain) + one.domain.encode("idna").decode()))
            for one in header.addresses
        )
    except (ValueError, IndexError, AttributeError, HeaderParseError):
        raise BadValueError(name, "must hold mail addresses, with commas between them.") from None
