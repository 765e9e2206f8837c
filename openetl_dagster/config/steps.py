"""Steps as the user writes them. Their options are checked by the `transforms` package."""

from typing import Any

from pydantic import Field

from openetl_dagster.config.base import Model, Name


class TransformEntry(Model):
    type: Name = Field(description="The step's name.")
    options: dict[str, Any] = Field(default_factory=dict, description="The step's own keys.")


class MaskEntry(Model):
    field: Name = Field(description="A column, or a dotted path into a nested one.")
    type: Name = Field(description="`hash`, `redact`, `partial`, `fake` or `encrypt`.")
    options: dict[str, Any] = Field(default_factory=dict, repr=False, description="The mask's own keys.")
    allow_derived: bool = Field(False, description="Let columns that steps made from this one stay unmasked.")
