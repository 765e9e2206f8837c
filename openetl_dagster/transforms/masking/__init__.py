"""Hides the values of columns, and of fields inside nested columns."""

from openetl_dagster.transforms.masking.masks import MASKS, Mask
from openetl_dagster.transforms.masking.step import bind_masks

__all__ = ["MASKS", "Mask", "bind_masks"]
