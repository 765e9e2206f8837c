"""Reading from a database that is one local file."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from openetl_dagster.adapters.databases.source import ReaderT, SqlConfigT, SqlExtract, SqlSource
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Extract, RepeatableExtract
from openetl_dagster.types.errors import AdapterError, ErrorCode


class FileDatabaseSource(SqlSource[SqlConfigT, ReaderT]):
    def existing_file(self, file: Path, kind: str) -> Path:
        if not file.is_file():
            raise AdapterError(f"There is no {kind} file {file}. Check config.path.", ErrorCode.NOT_FOUND)
        return file

    @abstractmethod
    def version(self, table: str) -> str | None:
        """See `RepeatableExtract.version`."""

    def snapshot(self, queries: Sequence[Query]) -> list[Extract]:
        return [_FileExtract(self, query.table) for query in queries]

    def is_plain_table(self, table: str, file: Path) -> bool:
        """A query or view may give other rows from the same file, and a file that we write changes by itself."""
        if not self.reads_table or file in self.connection.written_files:
            return False
        return self.session.fold_name(table) in map(self.session.fold_name, self.session.tables())

    def stamp(self, file: Path, log_suffix: str) -> str:
        # Even a reader may make an empty log.
        stats = [one.stat() for one in (file, file.with_name(file.name + log_suffix)) if one.exists()]
        return repr([(stat.st_size, stat.st_mtime_ns) for stat in stats if stat.st_size])


class _FileExtract(SqlExtract[FileDatabaseSource[Any, Any]], RepeatableExtract):
    def estimate_rows(self, query: Query) -> int | None:
        is_all = self.source.reads_table and not query.filter and not query.limit
        return self.source.session.count(self.table) if is_all else None

    def is_current(self) -> bool:
        return True

    def version(self) -> str | None:
        return self.source.version(self.table)
