"""Reading from a database that is one local file."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from openetl_dagster.adapters.databases.config import DatabaseFileConfig
from openetl_dagster.adapters.databases.source import ReaderT, SqlExtract, SqlSource
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Extract, RepeatableExtract
from openetl_dagster.types.errors import AdapterError, ErrorCode

FileConfigT = TypeVar("FileConfigT", bound=DatabaseFileConfig)


class FileDatabaseSource(SqlSource[FileConfigT, ReaderT]):
    @cached_property
    def file(self) -> Path:
        return self.config.file(self.connection.directory)

    def existing_file(self, kind: str) -> Path:
        if not self.file.is_file():
            raise AdapterError(f"There is no {kind} file {self.file}. Check config.path.", ErrorCode.NOT_FOUND)
        return self.file

    @abstractmethod
    def version(self, table: str) -> str | None:
        """See `RepeatableExtract.version`."""

    def snapshot(self, queries: Sequence[Query]) -> list[Extract]:
        return [_FileExtract(self, query.table) for query in queries]

    def is_plain_table(self, table: str) -> bool:
        """Whether the rows can change only if the file does. False for a view, a query, or a file that we write."""
        if not self.reads_table or self.file in self.connection.written_files:
            return False
        return self.session.fold_name(table) in map(self.session.fold_name, self.session.tables())

    def stamp(self, log_suffix: str) -> str:
        # Empty files are left out, since even a reader may create an empty write-ahead log.
        stats = [one.stat() for one in (self.file, Path(f"{self.file}{log_suffix}")) if one.exists()]
        return repr([(stat.st_size, stat.st_mtime_ns) for stat in stats if stat.st_size])


class _FileExtract(SqlExtract[FileDatabaseSource[Any, Any]], RepeatableExtract):
    def estimate_rows(self, query: Query) -> int | None:
        is_all = self.source.reads_table and not query.filter and not query.limit
        return self.source.session.count(self.table) if is_all else None

    def is_current(self) -> bool:
        return True

    def version(self) -> str | None:
        return self.source.version(self.table)
