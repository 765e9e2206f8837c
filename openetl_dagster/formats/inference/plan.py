"""Plans the files of a table together, with one type for each column, and reads them in those types."""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from openetl_dagster.core.adapter import WILDCARD
from openetl_dagster.formats.columns import declared_types, unite_names
from openetl_dagster.formats.inference.columns import FileProfile, declared_column, infer_type, inferred_column, survey
from openetl_dagster.formats.inference.grid import Cells, Grid
from openetl_dagster.formats.inference.values import ColumnReader
from openetl_dagster.formats.options import FormatOptions
from openetl_dagster.formats.plan import FilePlan, OnBadRow
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.columns import family


@dataclass(frozen=True)
class GridPlan(FilePlan):
    grid: Grid
    columns: Sequence[ColumnReader]

    @property
    def warning(self) -> str | None:
        return self.grid.warning

    def read(self, names: Sequence[str], batch_size: int, on_bad_row: OnBadRow = None) -> Batches:
        columns = [self.columns[self.schema.get_field_index(name)] for name in names]
        schema = pa.schema(column.field for column in columns)

        def convert(block: Cells) -> pa.RecordBatch:
            texts = block.columns([column.place for column in columns])
            results = [
                column.read(text, block, self.file, on_bad_row is not None)
                for column, text in zip(columns, texts, strict=True)
            ]
            batch = pa.RecordBatch.from_arrays([values for values, _ in results], schema=schema)
            bad = [row for _, rows in results for row in rows]
            return batch.take(np.delete(np.arange(len(batch)), bad)) if bad else batch

        with closing(self.grid.map(convert, on_bad_row)) as batches:
            for batch in batches:
                for start in range(0, len(batch), batch_size):
                    yield batch.slice(start, batch_size)


def plan_grids(grids: Sequence[Grid], config: FormatOptions, on_bad_row: OnBadRow) -> list[GridPlan]:
    own_names = unite_names([grid.names for grid in grids])
    names = list(dict.fromkeys(name for own in own_names for name in own))
    declared = declared_types(config.types, names)
    kept = declared_types(dict.fromkeys(config.kept_text - {WILDCARD}, "text"), names)
    for grid, own in zip(grids, own_names, strict=True):
        for place, name in enumerate(own):
            if place in grid.unspelled or family(grid.stated.get(place, pa.null())) not in ("null", "text"):
                kept.pop(name, None)
    declared = kept | declared
    surveys = []
    for grid, own in zip(grids, own_names, strict=True):
        unknown = {name: place for place, name in enumerate(own) if name not in declared and place not in grid.stated}
        spare = list(enumerate(own))[len(own) - grid.spare :]
        surveys.append(survey(grid, unknown | {name: place for place, name in spare}, config, on_bad_row))
    inferred = {name: infer_type(name, surveys) for name in names if name not in declared}

    def column(name: str, own_name: str, place: int, one: FileProfile) -> ColumnReader:
        if name in declared:
            return declared_column(pa.field(own_name, declared[name]), place, one)
        if place in one.grid.stated:
            return ColumnReader(pa.field(own_name, one.grid.stated[place]), place)
        return inferred_column(name, pa.field(own_name, inferred[name]), place, one, surveys)

    return [
        grid_plan(
            one.grid, [column(name, own[name], place, one) for place, name in enumerate(_used(own, one))], one.rows
        )
        for one, own in zip(surveys, own_names, strict=True)
    ]


def _used(names: Collection[str], one: FileProfile) -> list[str]:
    """Without the spare columns at the end that no row has filled."""
    used = list(names)
    for _ in range(one.grid.spare):
        if (profile := one.profiles[used[-1]]).has_values or profile.placeholders - {""}:
            break
        used.pop()
    return used


def grid_plan(grid: Grid, columns: Sequence[ColumnReader], rows: int | None) -> GridPlan:
    schema = pa.schema(column.field for column in columns)
    return GridPlan(grid.file, schema, rows, (), grid, columns, repeats=grid.repeats)
