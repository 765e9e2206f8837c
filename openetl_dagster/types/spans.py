"""Cuts many values out of one block of bytes, without a Python object for each."""

import numpy as np
import pyarrow as pa


def spans(
    data: pa.Buffer, starts: np.ndarray, ends: np.ndarray, type_: pa.DataType, missing: np.ndarray | None = None
) -> pa.Array:
    """The bytes from each start to its end, as text or binary. Those that `missing` marks become NULL."""
    # Every other value of the first array is a wanted one. The others are the gaps between them.
    offsets = np.empty(2 * len(starts) + 1, np.int64 if type_ == pa.large_binary() else np.int32)
    # The last value may lie before the first, and Arrow refuses an array that ends there.
    offsets[:-1:2], offsets[1::2], offsets[-1] = starts, ends, data.size
    with_gaps = pa.Array.from_buffers(type_, len(offsets) - 1, [None, pa.py_buffer(offsets), data])
    return with_gaps.take(pa.array(np.arange(0, len(with_gaps), 2, dtype=np.int32), mask=missing))
