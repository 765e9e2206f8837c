"""Finds settings that cannot work when runs execute on several machines."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from openetl_dagster.config.problems import KeyPath
from openetl_dagster.core.plan import Plan, Side

SHARED_FOLDER = "OPENETL_SHARED_FOLDER"
_ADVICE = f"or a folder that all machines mount, named in {SHARED_FOLDER}"


def cluster_errors(plan: Plan) -> Iterator[tuple[KeyPath, str]]:
    place, checkpoint = plan.target.place, plan.pipeline.checkpoint
    if _is_local(plan.target) or plan.target.adapter.id == "memory":
        yield ("target",), f"each worker would write its own {place}. Use a database server, S3, {_ADVICE}."
    is_local = checkpoint.storage == "file" and not _is_shared(plan.target.directory / checkpoint.path)
    if checkpoint.enabled and (is_local or checkpoint.storage == "memory"):
        yield ("checkpoint", "storage"), f"no other worker could resume from {checkpoint.storage}. Use target or redis."


def cluster_warnings(plan: Plan) -> Iterator[tuple[KeyPath, str]]:
    if _is_local(plan.source):
        yield ("source",), f"each worker reads its own {plan.source.place}. If it changes, use S3, {_ADVICE}."


def _is_local(side: Side[Any]) -> bool:
    return bool(side.adapter.addresses.suffixes) and not _is_shared(side.directory / getattr(side.config, "path", ""))


def _is_shared(path: Path) -> bool:
    folder = os.environ.get(SHARED_FOLDER)
    return folder is not None and path.expanduser().resolve().is_relative_to(Path(folder or os.devnull).resolve())
