"""Asks a source what it holds, and notes the answer in the catalog."""

from contextlib import closing
from typing import Any

from openetl_dagster.core.errors import AdapterError, ErrorCode
from openetl_dagster.core.locks import lock_files
from openetl_dagster.core.metrics import Observer
from openetl_dagster.core.retry import retrying
from openetl_dagster.core.source import Source
from openetl_dagster.core.types import INSTANTS, family, type_name
from openetl_dagster.project import catalog
from openetl_dagster.project.catalog import CatalogTable
from openetl_dagster.project.planning import is_pattern, source_sides
from openetl_dagster.project.project import Project


def discover(project: Project, pipeline_id: str, observer: Observer, *, columns: bool) -> dict[str, CatalogTable]:
    """Without `columns`, only the names of the tables are refreshed."""
    pipeline = project.entries[pipeline_id].pipeline
    sides = source_sides(project.entries[pipeline_id])
    known = project.catalog.tables(pipeline_id, pipeline.source) or {}

    def look() -> dict[str, CatalogTable]:
        tables = {}
        for endpoint in dict.fromkeys(side.endpoint.id for side in sides):
            named = [side for side in sides if side.endpoint.id == endpoint]
            connection = named[0].connection(project.open_vault())
            with (
                lock_files(named[0].local_files, observer),
                closing(named[0].adapter.open_source(connection)) as source,
            ):
                listed = source.list_tables()
                for name in dict.fromkeys([*listed, *(side.table for side in named if not is_pattern(side))]):
                    if name not in tables:
                        tables[name] = _describe(source, name) if columns else known.get(name, CatalogTable())
        return tables

    tables = retrying(pipeline.error_handling, observer)(look)
    catalog.record(project.catalog_path, pipeline_id, pipeline.source, tables)
    project.replan()
    if not columns and not project.plans.get(pipeline_id) and not project.errors:
        raise AdapterError(f"No table matches {sides[0].place}. Check the source's config.", ErrorCode.NOT_FOUND)
    return tables


def _describe(source: Source[Any], table: str) -> CatalogTable:
    shape = source.describe(table)
    counts_up = [key for key in shape.primary_key if family(shape.schema.field(key).type) == "integer"]
    times = [field.name for field in shape.schema if family(field.type) in INSTANTS]
    cursors = times + (counts_up if len(shape.primary_key) == 1 else [])
    return CatalogTable(
        columns={field.name: type_name(field) for field in shape.schema},
        primary_key=list(shape.primary_key),
        cursors=[name for name in cursors if source.may_track(table, name)],
    )
