"""The one error type that adapters and the engine raise."""

import traceback
from enum import StrEnum
from typing import Any

from openetl_dagster.config.secrets import redact


class ErrorCode(StrEnum):
    CONNECTION_FAILED = "CONNECTION_FAILED"
    AUTHENTICATION_FAILED = "AUTHENTICATION_FAILED"
    VALIDATION_FAILED = "VALIDATION_FAILED"
    DOWNLOAD_FAILED = "DOWNLOAD_FAILED"
    UPLOAD_FAILED = "UPLOAD_FAILED"
    TIMEOUT = "TIMEOUT"
    RATE_LIMITED = "RATE_LIMITED"
    NOT_FOUND = "NOT_FOUND"
    INVALID_CONFIG = "INVALID_CONFIG"
    UNKNOWN = "UNKNOWN"


_PASSING = (ErrorCode.CONNECTION_FAILED, ErrorCode.TIMEOUT, ErrorCode.RATE_LIMITED)


class AdapterError(Exception):
    """Says what went wrong and what to do next. The text holds no secret and no row contents."""

    def __init__(
        self,
        message: str,
        code: ErrorCode = ErrorCode.UNKNOWN,
        *,
        retryable: bool | None = None,
        context: dict[str, Any] | None = None,
        cause: BaseException | None = None,
    ) -> None:
        self.message = redact(message)
        super().__init__(self.message)
        self.code = code
        self.retryable = code in _PASSING if retryable is None else retryable
        self.context = {key: redact(v) if isinstance(v, str) else v for key, v in (context or {}).items()}
        self._cause = cause

    @property
    def cause(self) -> BaseException | None:
        return self._cause or self.__cause__

    def to_json(self) -> dict[str, Any]:
        # Only the cause's type is given, since a driver's own message may quote a row.
        return {
            "code": self.code.value,
            "message": self.message,
            "retryable": self.retryable,
            "context": self.context,
            "cause": type(self.cause).__name__ if self.cause else None,
        }


class BadValueError(AdapterError):
    """A value of `column` cannot be carried exactly."""

    def __init__(self, column: str, reason: str) -> None:
        super().__init__(f'column "{column}" {reason}', ErrorCode.VALIDATION_FAILED, context={"column": column})
        self.column = column


def invalid_config(message: str) -> AdapterError:
    return AdapterError(message, ErrorCode.INVALID_CONFIG)


def validation_failed(message: str) -> AdapterError:
    return AdapterError(message, ErrorCode.VALIDATION_FAILED)


def unexpected(error: Exception, *, with_text: bool) -> AdapterError:
    """Reports an exception that no code was written for, which is a bug."""
    text, place = f": {error}" if with_text else "", "".join(traceback.format_tb(error.__traceback__))
    return AdapterError(f"Unexpected {type(error).__name__}{text}. --debug shows where.", context={"traceback": place})


class LoadCalledOffError(BaseException):
    """The user's hook has cancelled the load. This is no failure, so error handlers must not catch it."""
