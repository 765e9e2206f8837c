"""The catalog file: what each source held when it was last asked, so that definitions load without connecting."""

import hashlib
from contextlib import closing
from pathlib import Path

import orjson
from pydantic import BaseModel, Field

from openetl_dagster.config.pipeline import SourceConnector
from openetl_dagster.config.problems import ConfigError
from openetl_dagster.core.disk import write_atomically
from openetl_dagster.core.errors import AdapterError
from openetl_dagster.core.state import Stored
from openetl_dagster.core.store import is_shared, open_store


class CatalogTable(BaseModel):
    # Type by name. Empty until `openetl discover` has looked.
    columns: dict[str, str] = Field(default_factory=dict)
    primary_key: list[str] = Field(default_factory=list)
    cursors: list[str] = Field(default_factory=list)


class CatalogSource(BaseModel):
    # Tells whether the entry is still about the same source.
    fingerprint: str
    tables: dict[str, CatalogTable]


class Catalog(Stored):
    pipelines: dict[str, CatalogSource] = Field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Catalog":
        try:
            catalog = cls.parse(path.read_bytes(), str(path)) if path.exists() else cls()
            if is_shared():
                with closing(open_store(path.parent)) as store:
                    for text in store.get(_space(path)).values():
                        catalog.pipelines.update(cls.parse(text, "The shared catalog").pipelines)
            return catalog
        except AdapterError as error:
            raise ConfigError(error.message) from None

    def tables(self, pipeline_id: str, source: SourceConnector) -> dict[str, CatalogTable] | None:
        entry = self.pipelines.get(pipeline_id)
        return entry.tables if entry and entry.fingerprint == _fingerprint(source) else None


def record(path: Path, pipeline_id: str, source: SourceConnector, tables: dict[str, CatalogTable]) -> None:
    catalog = Catalog.read(path)
    # Their order counts too.
    known = catalog.tables(pipeline_id, source)
    if known != tables or list(known) != list(tables):
        entry = CatalogSource(fingerprint=_fingerprint(source), tables=tables)
        if is_shared():
            with closing(open_store(path.parent)) as store:
                store.put(_space(path), {pipeline_id: Catalog(pipelines={pipeline_id: entry}).model_dump_json()})
            return
        updated = Catalog(pipelines={**catalog.pipelines, pipeline_id: entry})
        try:
            write_atomically(path, updated.model_dump_json(indent=2).encode() + b"\n")
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def _space(path: Path) -> str:
    return f"catalog/{path.name}"


def _fingerprint(source: SourceConnector) -> str:
    where = {key: value for key, value in source.config.items() if key not in ("table", "tables", "streams")}
    text = orjson.dumps([source.adapter_id, source.credential_id, where], default=str, option=orjson.OPT_SORT_KEYS)
    return hashlib.sha256(text).hexdigest()[:16]
