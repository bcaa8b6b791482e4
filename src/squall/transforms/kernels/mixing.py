"""Products with very small matrices, which general matrix routines are slow at."""

import numpy as np

from squall.runtime.jit import helper, kernel

BLOCK = 1024  # Pixels at a time, so that they stay in the first-level cache for all the rows.


@kernel
def mix(results: np.ndarray, matrices: np.ndarray, images: np.ndarray) -> None:
    """Fill the `(N, rows, L)` results from `(N, C, L)` images and one matrix each, or one for all."""
    for v in range(len(images)):
        _mix_image(results[v], matrices[v % len(matrices)], images[v])


@helper
def _mix_image(result: np.ndarray, matrix: np.ndarray, image: np.ndarray) -> None:
    for start in range(0, image.shape[1], BLOCK):
        for row in range(len(result)):
            total = result[row, start : start + BLOCK]
            for c in range(len(image)):
                weight, values = matrix[row, c], image[c, start:]
                for i in range(len(total)):
                    total[i] = total[i] + weight * values[i] if c else weight * values[i]
