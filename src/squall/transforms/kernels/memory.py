"""Arrays that start on a cache line. A vector that straddles two lines takes about twice as long to read or write."""

import numpy as np

from squall.runtime.jit import helper, kernel

LINE = 64  # Bytes.
LANES = LINE // 4  # Float32 values in a line.


@helper
def whole_lines(count: int) -> int:
    """`count` values, rounded up to a multiple of `LANES`."""
    return -(-count // LANES) * LANES


@kernel
def scratch(rows: int, length: int, dtype: np.dtype) -> np.ndarray:
    """Rows of at least `length` zeros."""
    length = whole_lines(length)
    values = np.zeros(rows * length + LINE, dtype)
    skip = -np.int64(values.ctypes.data) % LINE // values.itemsize
    return values[skip : skip + rows * length].reshape(rows, length)
