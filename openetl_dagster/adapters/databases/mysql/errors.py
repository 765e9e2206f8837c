"""Turns the driver's errors into AdapterError, leaving out the row values that the server quotes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pymysql

from openetl_dagster.adapters.databases.errors import cannot_connect
from openetl_dagster.types.errors import AdapterError, BadValueError, ErrorCode

_ABOUT_ROWS = {
    **dict.fromkeys((1048, 1138, 1263), "NULL is not allowed"),
    **dict.fromkeys((1062, 1586, 1761, 1762), "a unique key would be repeated"),
    **dict.fromkeys((1216, 1217, 1451, 1452), "a foreign key would be broken"),
    **dict.fromkeys((1264, 1690), "it is out of range"),
    **dict.fromkeys((1265, 1406), "it would be cut"),
    **dict.fromkeys((1292, 1300, 1366, 1367, 1411, 1416, 1977), "it is not valid for the type or character set"),
    **dict.fromkeys((3140, 3157), "it is not valid JSON, or is nested too deeply"),
    **dict.fromkeys((3819, 4025), "a check fails"),
    1301: "it is larger than max_allowed_packet",
    1526: "no partition takes it",
    1644: "a trigger refuses it",
}
_COLUMN = re.compile(r"(?:^Column|column) (?:'([^']*)'|`.*`\.`([^`]*)`) (?:at row \d+|cannot be null)$")
_CONSTRAINT = re.compile(r"for key '([^']*)'$|CONSTRAINT `([^`]*)`|^Check constraint '([^']*)'")
_DENIED = (1044, 1045, 1130, 1142, 1143, 1227, 1698, 3159)
_NOT_FOUND = (1049, 1146)
# Connection lost or refused, shutdown, too many clients, lock timeout, deadlock, or a table changed under a snapshot.
_TRANSIENT = (0, 1040, 1053, 1158, 1159, 1160, 1161, 1203, 1205, 1213, 1412, 1927, 2003, 2006, 2013, 4031)


@contextmanager
def translated(fallback: ErrorCode) -> Iterator[None]:
    try:
        yield
    except pymysql.Error as error:
        raise server_error(*_parts(error), fallback, error) from None


def server_error(number: int, text: str, fallback: ErrorCode, cause: Exception | None = None) -> AdapterError:
    code = fallback
    if number in _ABOUT_ROWS or fallback == ErrorCode.VALIDATION_FAILED:
        reason = _ABOUT_ROWS.get(number, f"warning {number}")
        if column := _COLUMN.search(text):
            return BadValueError(column[1] or column[2], f"has a value that MySQL refuses: {reason}.")
        named = _CONSTRAINT.search(text)
        text = f"a row is refused: {reason}" + (f" ({''.join(named.groups(''))})" if named else "")
        code = ErrorCode.VALIDATION_FAILED
    elif number in _TRANSIENT:
        code, text = ErrorCode.CONNECTION_FAILED, text or "the connection is lost"
    elif number in _NOT_FOUND:
        code = ErrorCode.NOT_FOUND
    elif number in _DENIED:
        code = ErrorCode.AUTHENTICATION_FAILED
    return AdapterError(f"MySQL: {text.rstrip('.')}.", code, context={"errno": number}, cause=cause)


def connect_error(error: pymysql.Error, server: str) -> AdapterError:
    (number, reason), step = _parts(error), ""
    if "timed out" in reason:
        code = ErrorCode.TIMEOUT
    elif number in _DENIED:
        code = ErrorCode.AUTHENTICATION_FAILED
    elif number in _NOT_FOUND:
        code = ErrorCode.NOT_FOUND
    elif "SSL" in reason:
        code, step = ErrorCode.AUTHENTICATION_FAILED, "Check sslmode and sslrootcert in the vault."
    else:
        code = ErrorCode.CONNECTION_FAILED
    failure = cannot_connect(f"MySQL at {server}", reason, code, error, step)
    failure.context["errno"] = number
    return failure


def _parts(error: pymysql.Error) -> tuple[int, str]:
    return (error.args[0], str(error.args[1])) if len(error.args) > 1 else (0, str(error))
