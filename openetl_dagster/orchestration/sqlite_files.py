"""The SQLite files of one of Dagster's storages, each created in one transaction and then kept open."""

import re
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import sqlalchemy

_BUSY_SECONDS = 60
# Each run has a file of its own, and one command may make or read hundreds of runs.
_MAX_OPEN = 4
_DEFINITIONS = "SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%' ORDER BY rowid"
# In this table, Alembic records how far a file has been migrated.
_VERSION_TABLE = (
    "CREATE TABLE alembic_version "
    "(version_num VARCHAR(32) NOT NULL, CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num))"
)
_SET_VERSION = "INSERT INTO alembic_version VALUES (?)"
# One engine serves all files, since each engine would compile the same statements again.
_opened = threading.local()
_ENGINE = sqlalchemy.create_engine("sqlite://", creator=lambda: _opened.file, poolclass=sqlalchemy.NullPool)


def last_migration(folder: Path) -> str:
    """The one migration that no other follows. Alembic would import every script to find it."""
    text = "\n".join(script.read_text("utf-8") for script in folder.glob("*.py"))
    followed = re.findall(r"\w+", " ".join(re.findall(r"^down_revision = (\([^)]*|.*)", text, re.MULTILINE)))
    (last,) = set(re.findall(r"^revision = .(\w+)", text, re.MULTILINE)).difference(followed)
    return str(last)


class SqliteFiles:
    def __init__(self, folder: str, synchronous: str = "FULL") -> None:
        self._setting = f"PRAGMA synchronous = {synchronous}"
        self._folder = Path(folder).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._connections: dict[str, sqlalchemy.Connection] = {}
        self._lock = threading.RLock()

    def url(self, name: str) -> str:
        return f"sqlite:///{self._folder.as_posix()}/{name}.db"

    @contextmanager
    def transaction(self, name: str) -> Iterator[sqlalchemy.Connection]:
        """Threads take turns. Within a transaction on the same file, this joins that transaction."""
        with self._lock:
            if name not in self._connections:
                for other in [one for one, kept in self._connections.items() if not kept.in_transaction()][_MAX_OPEN:]:
                    self._connections.pop(other).close()
                path = self._folder / f"{name}.db"
                _opened.file = sqlite3.connect(path, timeout=_BUSY_SECONDS, check_same_thread=False)
                self._connections[name] = _ENGINE.connect()
                _opened.file.execute(self._setting)
            connection = self._connections[name]
            with nullcontext() if connection.in_transaction() else connection.begin():
                yield connection

    def close(self) -> None:
        with self._lock:
            while self._connections:
                self._connections.popitem()[1].close()

    def version(self, name: str) -> str | None:
        """The file's last migration. A file has none until all its tables are there."""
        with suppress(sqlalchemy.exc.OperationalError), self.transaction(name) as connection:
            return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
        return None

    def create(self, name: str, tables: sqlalchemy.MetaData, version: Callable[[], str]) -> bool:
        """Gives False if the file has tables already, or another process is creating them."""

        def fill(connection: sqlalchemy.Connection) -> None:
            tables.create_all(connection, checkfirst=False)
            connection.exec_driver_sql(_VERSION_TABLE)
            connection.exec_driver_sql(_SET_VERSION, (version(),))

        return self._fill_if_empty(name, fill)

    def create_like(self, name: str, original: str) -> bool:
        """As `create`, with the tables and the version of another file."""

        def fill(connection: sqlalchemy.Connection) -> None:
            with self.transaction(original) as source:
                for definition in source.exec_driver_sql(_DEFINITIONS).scalars().all():
                    connection.exec_driver_sql(definition)
            connection.exec_driver_sql(_SET_VERSION, (self.version(original),))

        return self._fill_if_empty(name, fill)

    def _fill_if_empty(self, name: str, fill: Callable[[sqlalchemy.Connection], None]) -> bool:
        with suppress(sqlalchemy.exc.OperationalError), self.transaction(name) as connection:
            if connection.exec_driver_sql(_DEFINITIONS).first() is None:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                fill(connection)
                return True
        return False
