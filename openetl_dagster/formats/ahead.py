"""Parses the blocks of a text file in threads."""

import os
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import groupby
from typing import TypeVar

from openetl_dagster.runtime.threads import map_ahead
from openetl_dagster.types.errors import AdapterError

B = TypeVar("B")
T = TypeVar("T")
_WORKERS = min(os.cpu_count() or 1, 4)
# Only very long rows make a block this large. Such blocks are parsed one at a time, to limit memory.
LARGE_BLOCK = 5 << 20


def map_blocks(
    work: Callable[[B], T], blocks: Generator[B, None, None], size: Callable[[B], int]
) -> Generator[tuple[B, T], None, None]:
    """Yields each block with its result, in order."""

    def process(block: B | AdapterError) -> tuple[B, T]:
        if isinstance(block, AdapterError):
            raise block
        return block, work(block)

    def is_large(block: B | AdapterError) -> bool:
        return not isinstance(block, AdapterError) and size(block) > LARGE_BLOCK

    with closing(_then_error(blocks)) as ordered:
        for are_large, run in groupby(ordered, is_large):
            yield from map(process, run) if are_large else map_ahead(process, run, _WORKERS)  # noqa: B031


def _then_error(blocks: Generator[B, None, None]) -> Generator[B | AdapterError, None, None]:
    """An error waits behind the blocks that are still being parsed, so that the file's first fault is reported."""
    try:
        yield from blocks
    except AdapterError as error:
        yield error
