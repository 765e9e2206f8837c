"""A flat list of paths, such as a bucket's or an archive's, as folders and files."""

from collections import defaultdict
from collections.abc import Iterable

from pyarrow.fs import FileInfo, FileSelector, FileType

# The paths start here.
ROOT = "/root"


class Tree:
    """The part of a pyarrow filesystem that Selection uses."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._files = set(paths)
        self._folders: dict[str, set[str]] = defaultdict(set)
        for path in self._files:
            while folder := path.rpartition("/")[0]:
                self._folders[folder].add(path)
                path = folder

    def get_file_info(self, path: str | FileSelector) -> FileInfo | list[FileInfo]:
        if isinstance(path, FileSelector):
            return [info for child in self._folders[path.base_dir] for info in self._infos(child)]
        return next(iter(self._infos(path)), FileInfo(path, FileType.NotFound))

    def _infos(self, path: str) -> list[FileInfo]:
        """One name can be both."""
        kinds = {FileType.Directory: self._folders, FileType.File: self._files}
        return [FileInfo(path, kind) for kind, paths in kinds.items() if path in paths]
