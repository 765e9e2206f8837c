"""The project store: data that runs share outside any target, such as tokens, sent rows and rate limits."""

import os
from pathlib import Path

from openetl_dagster.runtime.store.base import STORE_URL, ProjectStore
from openetl_dagster.runtime.store.local import LocalProjectStore


def is_shared() -> bool:
    return bool(os.environ.get(STORE_URL))


def open_store(directory: Path) -> ProjectStore:
    """The store of the project in that folder."""
    if is_shared():
        from openetl_dagster.runtime.store.shared import SharedProjectStore

        return SharedProjectStore(os.environ[STORE_URL])
    return LocalProjectStore(directory / ".openetl")
