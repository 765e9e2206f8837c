"""Finds a file that is there both compressed and unpacked, so that its rows are not read twice."""

import hashlib
from collections.abc import Mapping

from openetl_dagster.formats.file import File
from openetl_dagster.formats.options import ARCHIVES, PACKINGS
from openetl_dagster.types.errors import invalid_config


def plain_copy(file: File, container: File, listed: Mapping[str, File]) -> File | None:
    """The listed file with the same content as `file`, which is `container` itself or one of its members."""
    for name in _unpacked_names(file, container):
        if (plain := listed.get(name)) is None:
            continue
        if _digest(file) == _digest(plain):
            return plain
        # A new a.csv beside an older a.csv.gz is what a log rotation leaves.
        if container.format == "archive":
            raise invalid_config(
                f"{plain.name} looks like an unpacked copy of {file.name}, but differs from it, so rows could come "
                "twice. Add one of them to exclude, or move the archive into a folder of its own to read both."
            )
    return None


def _unpacked_names(file: File, container: File) -> list[str]:
    """Where unpacking puts a file: beside the archive, or into a folder with the archive's name."""
    stem = _without(container.name, PACKINGS)
    if container.format != "archive":
        return [stem] if stem != container.name else []
    member, beside = file.name.removeprefix(f"{container.name}/"), container.name[: container.name.rfind("/") + 1]
    return [beside + member, f"{_without(stem, ARCHIVES)}/{member}"]


def _without(name: str, suffixes: Mapping[str, object]) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if (dot + suffix).lower() in suffixes else name


def _digest(file: File) -> bytes:
    with file.reading(), file.filesystem.open_input_stream(file.path, compression=file.compression) as stream:
        return hashlib.file_digest(stream, "sha256").digest()
