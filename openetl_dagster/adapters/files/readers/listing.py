"""Which files a path, folder or glob stands for."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType

from openetl_dagster.adapters.files.config import COMPRESSIONS, EXTENSIONS, Format
from openetl_dagster.adapters.files.readers.base import File
from openetl_dagster.adapters.files.shelf import is_among
from openetl_dagster.core.errors import AdapterError, ErrorCode, invalid_config

_FORMATS: dict[str, Format] = EXTENSIONS | {
    ".tab": "csv",
    ".psv": "csv",
    ".xlsm": "excel",
    ".xls": "excel",
    ".ods": "excel",
}
_NEUTRAL_EXTENSIONS = ("", ".txt", ".dat")
_HIDDEN = (".", "_openetl", "~$")
_ANY_DEPTH = "**"
Parts = tuple[str, ...]


class Selection:
    def __init__(
        self,
        filesystem: FileSystem,
        directory: str,
        pattern: str,
        format: Format | None,
        resolve: Callable[[str], str] = str,
    ) -> None:
        """A relative `pattern` starts at `directory`. `resolve` follows links, where the filesystem has them."""
        self._filesystem, self._directory, self._pattern = filesystem, PurePosixPath(directory), pattern
        self._format, self._resolve = format, resolve
        # A name that exists is meant literally, whatever characters it holds.
        base, parts = self._directory, PurePosixPath(pattern).parts
        while parts and (not _is_glob(parts[0]) or self._info(base / parts[0]).type != FileType.NotFound):
            base, parts = base / parts[0], parts[1:]
        self._base, self._is_literal = base, not parts
        self._parts = (*parts, "*") if parts[-1:] == (_ANY_DEPTH,) else parts or (_ANY_DEPTH, "*")

    def files(self) -> list[File]:
        """In order of their paths, and each once however many links lead to it."""
        if not (found := self._found()):
            kinds = "" if self._format or _extension(self._parts[-1]) else f" ({', '.join(_FORMATS)})"
            is_folder = self._is_literal and self._info(self._base).type == FileType.Directory
            problem = f"holds no data files{kinds}" if is_folder else "matches no file"
            raise AdapterError(
                f'path "{self._pattern}" {problem}. Relative paths start at {self._directory}.',
                ErrorCode.NOT_FOUND,
                context={"path": self._pattern},
            )
        files = [self._file(info) for info in found.values()]
        # A manifest.json or a report.xlsx beside the data is no part of it.
        if len(formats := {file.format for file in files}) > 1 and formats != {"csv", "parquet"}:
            raise invalid_config(
                f'path "{self._pattern}" has several formats. Set format to {" or ".join(sorted(formats))}.'
            )
        return files

    def holds(self, resolved: str) -> bool:
        """Whether the file at this path is selected, or would be once it exists."""
        path, base = PurePosixPath(resolved), PurePosixPath(self._resolve(str(self._base)))
        if resolved == self._resolve(str(self._directory / self._pattern)):
            return True
        if path.is_relative_to(base) and self._selects(path.relative_to(base).parts, self._parts):
            return True
        # Links may lead to it, or to its folder.
        return is_among(resolved, self._found()) or any(
            self._resolve(folder) == str(path.parent) and self._selects((path.name,), parts)
            for folder, parts, _ in self._walk(str(self._base), self._parts)
        )

    def _found(self) -> dict[str, FileInfo]:
        if self._is_literal and (only := self._info(self._base)).is_file:
            return {self._resolve(only.path): only}
        matches = [
            entry
            for _, parts, entries in self._walk(str(self._base), self._parts)
            for entry in entries
            if entry.is_file and self._selects((entry.base_name,), parts)
        ]
        found: dict[str, FileInfo] = {}
        for entry in sorted(matches, key=lambda entry: entry.path.split("/")):
            found.setdefault(self._resolve(entry.path), entry)
        return found

    def _walk(self, folder: str, parts: Parts, above: Parts = ()) -> Iterator[tuple[str, Parts, list[FileInfo]]]:
        """Each folder that the pattern reaches, with the rest of the pattern and the folder's entries."""
        if (resolved := self._resolve(folder)) in above or self._info(folder).type != FileType.Directory:
            return
        try:
            entries = self._filesystem.get_file_info(FileSelector(folder))
        except OSError as error:
            raise AdapterError(f"{folder} cannot be listed: {error}", ErrorCode.DOWNLOAD_FAILED) from error
        yield folder, parts, entries
        for entry in entries:
            if entry.type == FileType.Directory:
                for rest in _after(entry.base_name, parts):
                    if rest:
                        yield from self._walk(entry.path, rest, (*above, resolved))

    def _selects(self, names: Parts, parts: Parts) -> bool:
        if not names or not parts:
            return not names and not parts
        if len(names) == 1 and not self._is_data(names[0]):
            return False
        return any(self._selects(names[1:], rest) for rest in _after(names[0], parts))

    def _is_data(self, name: str) -> bool:
        """A pattern that names no extension passes over what else a folder holds, such as _SUCCESS or a README."""
        if (wanted := _extension(self._parts[-1])) and not _is_glob(wanted):
            return True
        if known := _FORMATS.get(_extension(name)):
            return self._format in (None, known)
        return self._format is not None and _extension(name) in _NEUTRAL_EXTENSIONS and not name.startswith("_")

    def _file(self, info: FileInfo) -> File:
        path = PurePosixPath(info.path)
        name = str(path.relative_to(self._directory) if path.is_relative_to(self._directory) else path)
        extension = _extension(path.name)
        format = self._format or ("csv" if extension == ".txt" else _FORMATS.get(extension))
        if format is None:
            known = " or ".join(dict.fromkeys(_FORMATS.values()))
            raise invalid_config(f"{name}: the extension does not tell the format. Set format to {known}.")
        return File.of(self._filesystem, info, name, format)

    def _info(self, path: object) -> FileInfo:
        try:
            return self._filesystem.get_file_info(str(path))
        except (OSError, ValueError) as error:
            raise AdapterError(f"{path} cannot be read: {error}", ErrorCode.DOWNLOAD_FAILED) from error


def _after(name: str, parts: Parts) -> list[Parts]:
    """What can be left of a pattern once it has matched this name."""
    if not parts or (name.startswith(_HIDDEN) and name != parts[0]):
        return []
    if parts[0] == _ANY_DEPTH:
        return [parts, *_after(name, parts[1:])]
    return [parts[1:]] if name == parts[0] or fnmatchcase(_folded(name), _folded(parts[0])) else []


def _is_glob(part: str) -> bool:
    return any(char in part for char in "*?[")


def _extension(name: str) -> str:
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix


def _folded(name: str) -> str:
    """`*.csv` must not miss ORDERS.CSV."""
    stem, dot, extension = name.rpartition(".")
    return stem + dot + extension.lower() if dot else name
