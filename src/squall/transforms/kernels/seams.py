"""Seam carving by dynamic programming.

`left` is the energy that earlier seams have left, and `cost[row + 1, LANES + column]` the least energy of a path from
the top to that pixel. Their rows are worked on in whole vectors, which a wall of energy fills up.
"""

import numpy as np

from squall.runtime.jit import helper, kernel
from squall.transforms.kernels.memory import LANES, scratch

WALL = 1e30


@kernel
def surviving_columns(energy: np.ndarray, counts: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """For each place in the carved `(N, H, W)` images, the column that its pixel came from."""
    n, height, width = energy.shape
    kept = np.zeros(energy.shape, np.int64)
    room = (width // LANES + 3) * LANES
    left, cost = scratch(height, room, energy.dtype), scratch(height + 1, room, energy.dtype)
    seams, places = np.empty((width + 1, height), np.int32), scratch(1, room, np.int32)[0]
    least = scratch(1, room, energy.dtype)[0]
    for image in range(n):
        rows, count = heights[image], counts[image]
        _start(left, cost, energy[image], rows)
        seams[0] = width  # Before the first seam there is no gap to close.
        for removed in range(count):
            _accumulate(left, cost, least, seams[removed], rows, width - removed)
            _follow_seam(seams[removed + 1], cost, rows, width - removed)
        _trace_origins(kept[image], places, seams[1 : count + 1], rows)
    return kept


@helper
def _start(left: np.ndarray, cost: np.ndarray, energy: np.ndarray, height: int) -> None:
    for column in range(cost.shape[1]):
        cost[0, column] = 0
    for row in range(height):
        for column in range(left.shape[1]):
            left[row, column] = cost[row + 1, column] = WALL
        for column in range(energy.shape[1]):
            left[row, column] = energy[row, column]


@helper
def _accumulate(
    left: np.ndarray, cost: np.ndarray, least: np.ndarray, gaps: np.ndarray, height: int, width: int
) -> None:
    """Close the gap that the last seam left in each row, and find the costs anew."""
    span = (width // LANES + 1) * LANES
    for row in range(height):
        own, above, below, gap = left[row], cost[row], cost[row + 1], gaps[row]
        # The compiler gives up on vectors if one loop both reads and writes `cost`, or chooses between two addresses.
        for i in range(span):
            least[i] = min(above[i + LANES - 1], above[i + LANES], above[i + LANES + 1])
        for i in range(span):
            moved = np.float32(np.int32(i) >= gap)
            energy = own[i] * (np.float32(1) - moved) + own[i + 1] * moved
            own[i], below[i + LANES] = energy, energy + least[i]


@helper
def _follow_seam(seam: np.ndarray, cost: np.ndarray, height: int, width: int) -> None:
    """Follow the cheapest path up from the bottom, the leftmost among equals."""
    column, least = 0, cost[height, LANES]
    for i in range(width):
        if cost[height, LANES + i] < least:
            column, least = i, cost[height, LANES + i]
    for row in range(height - 1, -1, -1):
        seam[row] = column
        above = cost[row, LANES + column - 1 :]
        if above[0] <= min(above[1], above[2]):
            column = max(column - 1, 0)
        elif above[2] < above[1]:
            column = min(column + 1, width - 1)


@helper
def _trace_origins(kept: np.ndarray, places: np.ndarray, seams: np.ndarray, height: int) -> None:
    """Put the seams back, last first: each moves the pixels from its place onwards one column to the right."""
    width = kept.shape[1]
    for row in range(height):
        for i in range(len(places)):
            places[i] = min(i, width - len(seams) - 1)
        for removed in range(len(seams) - 1, -1, -1):
            gap = seams[removed, row]
            for i in range(len(places)):
                place = places[i]
                places[i] = np.int32(place + 1) if place >= gap else place
        for i in range(width):
            kept[row, i] = places[i]
