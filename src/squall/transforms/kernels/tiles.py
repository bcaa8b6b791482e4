"""The tile histograms of contrast-limited equalisation, and the look-up in them."""

import numpy as np
from numpy import uint64 as index  # An unsigned index spares the test for negative ones.

from squall.runtime.jit import helper, kernel


@kernel
def fill_tables(tables: np.ndarray, bins: np.ndarray, tile: np.ndarray, ceiling: np.ndarray) -> None:
    """Write each tile's cumulative, clipped histogram into `tables`."""
    planes, height, width = bins.shape
    histogram = np.empty(tables.shape[3], np.int32)
    for plane in range(planes):
        tall, wide = tile[plane, 0], tile[plane, 1]
        rows, columns = _mirrored_places(height, tall), _mirrored_places(width, wide)
        share = np.float32(1 / (tall * wide))
        for i in range(len(rows) // tall):
            for j in range(len(columns) // wide):
                histogram[:] = 0
                for row in range(tall):
                    source = rows[i * tall + row]
                    for column in range(wide):
                        histogram[bins[plane, source, columns[index(j * wide + column)]]] += 1
                _clip_histogram(histogram, np.int32(ceiling[plane]), tall * wide)
                total = 0
                for level in range(len(histogram)):
                    total += histogram[level]
                    tables[plane, i, j, level] = np.float32(min(total, tall * wide)) * share


@kernel
def _mirrored_places(length: int, side: int) -> np.ndarray:
    places = np.empty(-(-length // side) * side, np.uint32)
    for place in range(len(places)):
        places[place] = length - 1 - abs(place % max(2 * length - 2, 1) - (length - 1)) if length > 1 else 0
    return places


@helper
def _clip_histogram(histogram: np.ndarray, ceiling: int, total: int) -> None:
    """Cut the bins at `ceiling` and deal the excess out: evenly at first, then one each to evenly spaced bins."""
    size, excess = len(histogram), total
    for level in range(size):
        excess -= min(histogram[level], ceiling)
    share, excess, room = excess // size, total, 0
    for level in range(size):
        histogram[level] = ceiling if histogram[level] + 2 * share >= ceiling else histogram[level] + share
        excess -= histogram[level]
        room += histogram[level] < ceiling
    first = 0
    while excess > 0 and room > 0:
        for level in range(first, size, max(1, room // excess)):
            if histogram[level] < ceiling:
                histogram[level] += 1
                excess -= 1
                room -= histogram[level] == ceiling
        first = (first + 1) % size


@kernel
def blend_tables(tables: np.ndarray, bins: np.ndarray, tile: np.ndarray) -> np.ndarray:
    """Look each pixel's bin up in the tables of the four nearest tiles, and blend them bilinearly."""
    planes, height, width = bins.shape
    result = np.empty(bins.shape, np.float32)
    for plane in range(planes):
        above, below, downs = _neighbours(height, tile[plane, 0])
        lefts, rights, acrosses = _neighbours(width, tile[plane, 1])
        for row in range(height):
            upper, lower, down = tables[plane, above[row]], tables[plane, below[row]], downs[row]
            for column in range(width):
                level, left, right = bins[plane, row, column], lefts[column], rights[column]
                start = upper[left, level] + down * (lower[left, level] - upper[left, level])
                end = upper[right, level] + down * (lower[right, level] - upper[right, level])
                result[plane, row, column] = start + acrosses[column] * (end - start)
    return result


@kernel
def _neighbours(length: int, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each place on an axis: the tiles whose centres lie before and after it, and the weight of the latter."""
    before, after, weight = np.empty(length, np.uint32), np.empty(length, np.uint32), np.empty(length, np.float32)
    for place in range(length):
        owner, within = divmod(place + side // 2, side)
        before[place], after[place], weight[place] = max(owner - 1, 0), min(owner, (length - 1) // side), within / side
    return before, after, weight
