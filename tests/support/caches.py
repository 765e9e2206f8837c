"""Caches for work that libraries expect to do once in a process, and that the tests would repeat for each command."""

import copy
from functools import cache
from types import SimpleNamespace

import typer.main
import yaml
from ruamel.yaml import YAML


def cache_parsing(patch):
    # Typer builds all commands and their options for each call.
    patch.setattr(typer.main, "get_command", cache(typer.main.get_command))
    patch.setattr(YAML, "load", _parsing_once(YAML.load))


def cache_dagster_settings(patch):
    # Imported late, so that a run of tests without Dagster does not wait for it.
    from alembic.script import ScriptDirectory
    from dagster._core.instance import ref
    from dagster._serdes import config_class

    # Dagster's own storages import all their migrations for each file.
    patch.setattr(ScriptDirectory, "from_config", cache(ScriptDirectory.from_config))
    # Dagster writes each part of an instance's settings as YAML, and parses it again.
    patch.setattr(ref, "yaml", SimpleNamespace(dump=_once(yaml.dump)))
    patch.setattr(config_class, "load_run_config_yaml", _once(config_class.load_run_config_yaml))


def _once(function):
    results = {}

    def call(*arguments, **options):
        if (key := repr((arguments, options))) not in results:
            results[key] = function(*arguments, **options)
        return copy.deepcopy(results[key])

    return call


def _parsing_once(parse):
    """Most tests run the same configuration and vault several times."""
    documents = {}

    def load(parser, content):
        if parser.typ != ["safe"] or not isinstance(content, bytes) or len(content) > 10_000:
            return parse(parser, content)
        if (key := (parser.Constructor, content)) not in documents:
            documents[key] = parse(parser, content)
        return copy.deepcopy(documents[key])

    return load
