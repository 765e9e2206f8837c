"""Caches for work that libraries expect to do once in a process, and that the tests would repeat for each command."""

import copy
import shutil
from functools import cache, lru_cache
from pathlib import Path

import typer.main
from ruamel.yaml import YAML


def cache_parsing(patch):
    # Typer builds all commands and their options for each call.
    patch.setattr(typer.main, "get_command", cache(typer.main.get_command))
    patch.setattr(YAML, "load", _parsing_once(YAML.load))


def cache_dagster_storage(patch, folder):
    # Imported late, so that a run of tests without Dagster does not wait for it.
    from alembic.script import ScriptDirectory
    from dagster._core.storage.event_log.sqlite.sqlite_event_log import SqliteEventLogStorage
    from dagster._core.storage.runs.sqlite import sqlite_run_storage

    # Dagster imports all its migrations five times for each run.
    patch.setattr(ScriptDirectory, "from_config", cache(ScriptDirectory.from_config))
    # These engines keep no connection open, but they do keep their compiled statements.
    patch.setattr(sqlite_run_storage, "create_engine", lru_cache(8)(sqlite_run_storage.create_engine))
    patch.setattr(SqliteEventLogStorage, "_initdb", _copying_empty_log(SqliteEventLogStorage._initdb, folder))


def _copying_empty_log(create_tables, folder):
    """Each run's events have a SQLite file of their own, and copying an empty one is quicker than creating it."""
    empty = folder / "events.db"

    def initdb(storage, engine, for_index_shard=False):
        file = Path(engine.url.database)
        if file.exists() or file.stem == "index":
            create_tables(storage, engine, for_index_shard)
        elif empty.exists():
            shutil.copyfile(empty, file)
        else:
            create_tables(storage, engine)
            shutil.copyfile(file, empty)

    return initdb


def _parsing_once(parse):
    """Most tests run the same configuration and vault several times."""
    documents = {}

    def load(yaml, content):
        if yaml.typ != ["safe"] or not isinstance(content, bytes) or len(content) > 10_000:
            return parse(yaml, content)
        if (key := (yaml.Constructor, content)) not in documents:
            documents[key] = parse(yaml, content)
        return copy.deepcopy(documents[key])

    return load
