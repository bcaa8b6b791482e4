"""Seam carving by dynamic programming."""

import numpy as np
from numpy import uint64 as index  # An unsigned index spares the test for negative ones.

from squall.transforms.kernels import kernel


@kernel
def surviving_columns(energy: np.ndarray, counts: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """For each place in the carved `(N, H, W)` images, the column that its pixel came from. Overwrites `energy`."""
    n, full_height, full_width = energy.shape
    kept = np.zeros(energy.shape, np.int64)
    columns = np.empty((full_height, full_width), np.int32)
    cost = np.empty((full_height, full_width + 2), energy.dtype)  # An infinite column stands on either side.
    cost[:, 0] = np.inf
    for image in range(n):
        height, width = heights[image], full_width - counts[image]
        for row in range(height):
            for column in range(full_width):
                columns[row, column] = column
        for removed in range(counts[image]):
            _accumulate(energy[image], cost, height, full_width - removed)
            _remove_seam(energy[image], columns, cost, height, full_width - removed)
        for row in range(height):
            for column in range(width):
                kept[image, row, column] = columns[row, column]
            for column in range(width, full_width):
                kept[image, row, column] = columns[row, width - 1]
    return kept


@kernel
def _accumulate(energy: np.ndarray, cost: np.ndarray, height: int, width: int) -> None:
    """The least energy of a path from the top to each pixel."""
    for row in range(height):
        cost[row, width + 1] = np.inf
    for column in range(width):
        cost[0, column + 1] = energy[0, column]
    for above in range(height - 1):
        for column in range(width):
            least = min(cost[above, column], cost[above, column + 1], cost[above, column + 2])
            cost[above + 1, column + 1] = energy[above + 1, column] + least


@kernel
def _remove_seam(energy: np.ndarray, columns: np.ndarray, cost: np.ndarray, height: int, width: int) -> None:
    """Follow the cheapest path up from the bottom, the leftmost among equals, and close the gap in each row."""
    seam, first, last = 0, 0, width - 1
    for row in range(height - 1, -1, -1):
        least = np.inf
        for column in range(first, last + 1):
            if cost[row, column + 1] < least:
                seam, least = column, cost[row, column + 1]
        for step in range(width - 1 - seam):
            energy[row, index(seam + step)] = energy[row, index(seam + step + 1)]
            columns[row, index(seam + step)] = columns[row, index(seam + step + 1)]
        first, last = max(seam - 1, 0), min(seam + 1, width - 1)
