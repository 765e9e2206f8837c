"""A change to some rows of a stored piece of a table, such as a file or a row group."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


@dataclass(frozen=True)
class Edit:
    # How many rows the piece had. Places count from 0 among those.
    size: int
    removed: NDArray[np.int64]
    # The rows at the places `updated` get the values of `rows`.
    updated: NDArray[np.int64]
    rows: pa.RecordBatch
    # The columns that must be written again, in the table's order. If rows are removed, those are all.
    changed: list[str]

    @property
    def left(self) -> int:
        return self.size - len(self.removed)

    def apply(self, names: Iterable[str], columns: Iterable[pa.Array]) -> Iterator[pa.Array]:
        """Takes and gives these columns of the whole piece. The rows keep their order."""
        order = np.arange(self.size)
        order[self.updated] = np.arange(self.size, self.size + len(self.updated))
        taken = pa.array(np.delete(order, self.removed))
        for name, column in zip(names, columns, strict=True):
            yield pa.concat_arrays([column, self.rows[name]]).take(taken)
