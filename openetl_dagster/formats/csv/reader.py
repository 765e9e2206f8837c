"""The reader of the CSV format."""

from collections.abc import Sequence

import pyarrow as pa

from openetl_dagster.formats.csv.layout import detect_layout, known_layout
from openetl_dagster.formats.file import File
from openetl_dagster.formats.inference.plan import GridPlan, grid_plan, plan_grids
from openetl_dagster.formats.inference.values import ColumnReader
from openetl_dagster.formats.options import FormatOptions
from openetl_dagster.formats.plan import OnBadRow


def plan(files: Sequence[File], config: FormatOptions, on_bad_row: OnBadRow) -> list[GridPlan]:
    return plan_grids([detect_layout(file, config) for file in files], config, on_bad_row)


def plan_known(file: File, schema: pa.Schema, delimiter: str | None) -> GridPlan:
    layout = known_layout(file, delimiter or ",")
    fields = [schema.field(name) if name in schema.names else pa.field(name, pa.string()) for name in layout.names]
    columns = [ColumnReader(field.with_nullable(True), index) for index, field in enumerate(fields)]
    return grid_plan(layout, columns, None)


def estimate_rows(file: File) -> int | None:
    if file.compression:
        return None
    with file.open() as stream:
        start = stream.read(1 << 16)
    return max(len(start.splitlines()) * file.size // max(len(start), 1) - 1, 0)
