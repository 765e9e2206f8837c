"""The columns that a flow's inputs and outputs declare."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from openetl_dagster.config.base import Model, Name
from openetl_dagster.config.problems import suggest
from openetl_dagster.config.type_names import DECIMAL_TYPE

POSITIVE = "positive integer"
COLUMN_TYPES = ("string", "integer", "float", "boolean", "date", POSITIVE, "timestamp", "timestamptz", "time")


def _column_type(text: str) -> str:
    if (size := DECIMAL_TYPE.fullmatch(text.replace(" ", ""))) and max(int(size[2]), 1) <= int(size[1]) <= 38:
        return f"decimal({int(size[1])},{int(size[2])})"
    if text not in COLUMN_TYPES:
        raise ValueError(f'there is no type "{text}". {suggest(text, [*COLUMN_TYPES, "decimal(38,2)"])}')
    return text


_COLUMN_TYPE_SCHEMA = WithJsonSchema({"type": "string", "enum": list(COLUMN_TYPES)})
ColumnType = Annotated[str, AfterValidator(_column_type), _COLUMN_TYPE_SCHEMA]


def plain_type(type_: str) -> str:
    """The name by which readers and the `cast` step know a column's type."""
    return {"string": "text", POSITIVE: "integer"}.get(type_, type_)


class ColumnDefinition(Model):
    type: ColumnType = Field(description="The type of its values.")
    description: str | None = Field(None, description="What it means, for people and for the model.")


def _spelled_out(column: Any) -> Any:
    return {"type": column} if isinstance(column, str) else column


class FileSchema(Model):
    name: str | None = Field(None, description="A label for your own use.")
    columns: dict[Name, Annotated[ColumnDefinition, BeforeValidator(_spelled_out)]] = Field(
        min_length=1, description="For each column its `type` and `description`, or just its type."
    )

    @property
    def types(self) -> dict[str, str]:
        return {name: column.type for name, column in self.columns.items()}
