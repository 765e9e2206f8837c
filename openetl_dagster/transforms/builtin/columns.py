"""Steps that choose, rename and group columns."""

import pyarrow as pa
from pydantic import Field

from openetl_dagster.config.base import Name, Names
from openetl_dagster.core.state import BOOKKEEPING
from openetl_dagster.core.steps import Applied, Rows, Step, Transform
from openetl_dagster.transforms.columns import Computed, check_no_collisions, find_field, find_names, write_column
from openetl_dagster.transforms.values.paths import follow
from openetl_dagster.types.columns import find_column
from openetl_dagster.types.errors import invalid_config


class Select(Transform):
    fields: Names = Field(min_length=1, description="The columns to keep, in their new order.")

    def bind(self, schema: pa.Schema, rows: Rows) -> Step:
        ours = [name for name in schema.names if name.startswith(BOOKKEEPING)]
        return _keep(schema, list(dict.fromkeys([*find_names(schema, self.fields, "fields"), *ours])))


class Drop(Transform):
    fields: Names = Field(min_length=1, description="The columns to remove.")

    def bind(self, schema: pa.Schema, rows: Rows) -> Step:
        dropped = find_names(schema, self.fields, "fields")
        if len(dropped) == len(schema):
            raise invalid_config("options.fields: no column would be left.")
        return _keep(schema, [name for name in schema.names if name not in dropped])


class RenameKey(Transform):
    from_: Name = Field(alias="from", description="A column, or a dotted path into one, as in `items.0.sku`.")
    to: Name = Field(description="The new name.")

    def bind(self, schema: pa.Schema, rows: Rows) -> Step:
        source, path = self._source(schema)
        name = source.name
        others = [(other, f'the column "{other}"') for other in schema.names if other != name]
        check_no_collisions([*others, (self.to, f'"{self.from_}"')], "Drop the column first, or choose another name.")
        if path:
            field, reach = follow(source, path, lambda: (batch[name] for batch in rows()))
            return write_column(schema, field.with_name(self.to), [name], lambda batch: (reach(batch[name]), ()))
        output = schema.set(schema.names.index(name), source.with_name(self.to))

        def apply(batch: pa.RecordBatch) -> Applied:
            return Applied(pa.RecordBatch.from_arrays(batch.columns, schema=output))

        return Step(output, apply, {self.to: (name,)}, {self.to: name})

    def _source(self, schema: pa.Schema) -> tuple[pa.Field, list[str]]:
        """A column's own name may hold dots, so the longest name wins."""
        parts = self.from_.split(".")
        for count in range(len(parts), 1, -1):
            if (name := find_column(schema.names, ".".join(parts[:count]))) is not None:
                return schema.field(name), parts[count:]
        return find_field(schema, parts[0], "from"), parts[1:]


class MergeObjects(Transform):
    fields: Names = Field(min_length=1, description="The columns that become the object's keys.")
    to: Name = Field(description="The column to write.")

    def bind(self, schema: pa.Schema, rows: Rows) -> Step:
        names = find_names(schema, self.fields, "fields")
        members = [schema.field(name) for name in names]

        def compute(batch: pa.RecordBatch) -> Computed:
            return pa.StructArray.from_arrays([batch[name] for name in names], fields=members), ()

        return write_column(schema, pa.field(self.to, pa.struct(members)), names, compute)


def _keep(schema: pa.Schema, names: list[str]) -> Step:
    return Step(pa.schema(map(schema.field, names), schema.metadata), lambda batch: Applied(batch.select(names)))
