"""Bilinear reading of an image at given positions, and its transpose.

Images are flat `(N, C, H * W)` arrays. `columns` and `rows` are `(N, H, W)`, or 1 long on an axis that they ignore.
"""

import numpy as np
from numpy import uint32

from squall.runtime.jit import helper, kernel


@helper
def _split(before: np.ndarray, weights: np.ndarray, positions: np.ndarray, length: int) -> None:
    """The pixel before each mirrored position, and the weight of the one after it."""
    real = weights.dtype.type
    last, period, latest = real(length - 1), real(max(2 * length - 2, 1)), real(max(length - 2, 0))
    for i in range(len(positions)):
        folded = min(abs(positions[i] - period * np.rint(positions[i] / period)), last)
        whole = min(np.floor(folded), latest)
        before[i], weights[i] = uint32(whole), folded - whole
    if len(positions) == 1:
        before[:], weights[:] = before[0], weights[0]


@helper
def _locate(
    places: np.ndarray, weights: np.ndarray, columns: np.ndarray, rows: np.ndarray, row: int, height: int
) -> None:
    """For one row of the result: each pixel's top left source in `places[0]`, and its weights across and down."""
    width = places.shape[1]
    _split(places[0], weights[0], columns[min(row, len(columns) - 1)], width)
    _split(places[1], weights[1], rows[min(row, len(rows) - 1)], height)
    corners, lines, end = places[0], places[1], uint32(max(height - 2, 0) * width + max(width - 2, 0))
    for i in range(width):
        corners[i] = min(uint32(corners[i] + lines[i] * uint32(width)), end)  # Even a NaN stays inside the image.


@kernel
def read(results: np.ndarray, images: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> None:
    """Fill the `(N, C, H, W)` results."""
    n, _, height, width = results.shape
    places, weights = np.empty((2, width), uint32), np.empty((2, width), images.dtype)
    east, south = uint32(width > 1), uint32(width * (height > 1))
    for v in range(n):
        if columns.shape[1] == rows.shape[2] == 1:
            _read_grid(results[v], images[v], columns[v, 0], rows[v, :, 0], east, south)
            continue
        for row in range(height):
            _locate(places, weights, columns[v], rows[v], row, height)
            _read_row(results[v], row, images[v], places[0], weights, east, south)


@kernel
def _read_grid(
    result: np.ndarray, image: np.ndarray, columns: np.ndarray, rows: np.ndarray, east: int, south: int
) -> None:
    """Where the rows and the columns are straight, whole rows can be blended first."""
    channels, height, width = result.shape
    lefts, across, line = np.empty(width, uint32), np.empty(width, image.dtype), np.empty(width, image.dtype)
    tops, down = np.empty(height, uint32), np.empty(height, image.dtype)
    _split(lefts, across, columns, width)
    _split(tops, down, rows, height)
    for c in range(channels):
        for row in range(height):
            top, weight = np.uint64(tops[row] * width), down[row]
            for i in range(np.uint64(width)):
                line[i] = image[c, top + i] + weight * (image[c, top + south + i] - image[c, top + i])
            for i in range(width):
                result[c, row, i] = line[lefts[i]] + across[i] * (line[lefts[i] + east] - line[lefts[i]])


@helper
def _read_row(
    result: np.ndarray, row: int, image: np.ndarray, corners: np.ndarray, weights: np.ndarray, east: int, south: int
) -> None:
    for i in range(len(corners)):
        at, across, down = corners[i], weights[0, i], weights[1, i]
        for c in range(3):  # A fixed count unrolls, and plain reads are faster than gathering vectors.
            if c < len(image):
                a, b, d, e = image[c, at], image[c, at + east], image[c, at + south], image[c, at + south + east]
                upper, lower = a + across * (b - a), d + across * (e - d)
                result[c, np.uint64(row), i] = upper + down * (lower - upper)


@kernel
def scatter(totals: np.ndarray, grads: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> None:
    """Add the `(N, C, H, W)` gradients to the pixels that were read for them."""
    n, _, height, width = grads.shape
    places, weights = np.empty((2, width), uint32), np.empty((2, width), grads.dtype)
    east, south = uint32(width > 1), uint32(width * (height > 1))
    for v in range(n):
        for row in range(height):
            _locate(places, weights, columns[v], rows[v], row, height)
            _scatter_row(totals[v], grads[v], np.uint64(row), places[0], weights, east, south)


@helper
def _scatter_row(
    total: np.ndarray, grad: np.ndarray, row: int, corners: np.ndarray, weights: np.ndarray, east: int, south: int
) -> None:
    for i in range(len(corners)):
        at, across, down = corners[i], weights[0, i], weights[1, i]
        for c in range(3):
            if c < len(total):
                lower = grad[c, row, i] * down
                upper = grad[c, row, i] - lower
                total[c, at] += upper - upper * across
                total[c, at + east] += upper * across
                total[c, at + south] += lower - lower * across
                total[c, at + south + east] += lower * across
