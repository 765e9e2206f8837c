"""Reading from a database that is one local file."""

from pathlib import Path

from openetl_dagster.adapters.databases.source import SessionT, SqlConfigT, SqlSource
from openetl_dagster.core.query import Query
from openetl_dagster.types.errors import AdapterError, ErrorCode


class FileDatabaseSource(SqlSource[SqlConfigT, SessionT]):
    def existing_file(self, file: Path, kind: str) -> Path:
        if not file.is_file():
            raise AdapterError(f"There is no {kind} file {file}. Check config.path.", ErrorCode.NOT_FOUND)
        return file

    def estimate_rows(self, query: Query) -> int | None:
        return self.session.count(query.table) if self.reads_table and not query.filter and not query.limit else None

    def is_current(self) -> bool:
        return True

    def is_plain_table(self, table: str, file: Path) -> bool:
        """A query or view may give other rows from the same file, and a file that we write changes by itself."""
        if not self.reads_table or file in self.connection.written_files:
            return False
        return self.session.fold_name(table) in map(self.session.fold_name, self.session.list_tables())

    def stamp(self, file: Path, log_suffix: str) -> str:
        # Even a reader may make an empty log.
        stats = [one.stat() for one in (file, file.with_name(file.name + log_suffix)) if one.exists()]
        return repr([(stat.st_size, stat.st_mtime_ns) for stat in stats if stat.st_size])
