"""Errors of the file system, as ours."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from openetl_dagster.types.errors import AdapterError, ErrorCode


@contextmanager
def translated(label: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise AdapterError(f"Cannot write {label}: {reason}.", ErrorCode.UPLOAD_FAILED) from error
