"""Counts and sums over a disc around each pixel.

Planes are flat `(P, L)` arrays, `stride` values to a row, with `margin` pixels of padding on every side. Levels are
16-bit, so that a vector holds many; the casts tell the compiler that nothing wider is needed.
"""

import numpy as np
from numpy import int16, uint16

from squall.transforms.kernels import kernel

BLOCK = 2048  # Pixels at a time, so that their running sums stay in the first-level cache.
FLUSH = 64  # This many times four 8-bit levels fit a 16-bit sum.


@kernel
def _quarter_disc(radius: int, stride: int) -> np.ndarray:
    """Pairs of offsets, a right angle apart. With their negatives and the centre they make up the disc."""
    offsets, count = np.empty((radius * (radius + 1), 2), np.int64), 0
    for down in range(radius + 1):
        for across in range(1, radius + 1):
            if down * down + across * across <= radius * radius:
                offsets[count, 0], offsets[count, 1] = down * stride + across, across * stride - down
                count += 1
    return offsets[:count]


@kernel
def _four(plane: np.ndarray, start: int, offsets: np.ndarray, pair: int) -> tuple[np.ndarray, ...]:
    first, second = offsets[pair, 0], offsets[pair, 1]
    return plane[start + first :], plane[start - first :], plane[start + second :], plane[start - second :]


@kernel
def medians(levels: np.ndarray, radius: np.ndarray, stride: int, margin: int) -> np.ndarray:
    """The median level, found bit by bit: the greatest that has at most half of the disc below it."""
    result = np.zeros(levels.shape, int16)
    below, half, trial = np.empty(BLOCK, uint16), np.empty(BLOCK, uint16), np.empty(BLOCK, int16)
    first, end = margin * (stride + 1), levels.shape[1] - margin * (stride + 1)
    for p in range(len(levels)):
        plane, offsets = levels[p], _quarter_disc(radius[p], stride)
        for start in range(first, end, BLOCK):
            n, own, median = min(BLOCK, end - start), plane[start:], result[p, start:]
            for bit in range(8, -1, -1):  # The first round counts the pixels that are inside the image.
                for i in range(n):
                    trial[i] = median[i] + (1 << bit)
                    below[i] = own[i] < trial[i]
                for pair in range(len(offsets)):
                    a, b, c, d = _four(plane, start, offsets, pair)
                    for i in range(n):
                        t = trial[i]
                        below[i] += uint16(a[i] < t) + uint16(b[i] < t) + uint16(c[i] < t) + uint16(d[i] < t)
                for i in range(n):
                    if bit == 8:
                        half[i] = below[i] >> 1
                    else:
                        median[i] = trial[i] if below[i] <= half[i] else median[i]
    return result


@kernel
def window_sums(
    levels: np.ndarray, low: np.ndarray, width: np.ndarray, radius: np.ndarray, stride: int, margin: int
) -> tuple[np.ndarray, np.ndarray]:
    """How many of the disc's levels lie in `[low, low + width)`, and by how much they exceed `low` in all."""
    counts, totals = np.zeros(levels.shape, np.int32), np.zeros(levels.shape, np.int32)
    count, total = np.empty(BLOCK, uint16), np.empty(BLOCK, uint16)
    first, end = margin * (stride + 1), levels.shape[1] - margin * (stride + 1)
    for p in range(len(levels)):
        plane, span, offsets = levels[p], uint16(width[p]), _quarter_disc(radius[p], stride)
        for start in range(first, end, BLOCK):
            n, own, floor = min(BLOCK, end - start), plane[start:], low[p, start:]
            all_counts, all_totals = counts[p, start:], totals[p, start:]
            for i in range(n):
                rise = uint16(own[i] - floor[i])  # A level below the window wraps around to far above it.
                all_counts[i], all_totals[i] = rise < span, rise * (rise < span)
            for batch in range(0, len(offsets), FLUSH):
                count[:], total[:] = 0, 0
                for pair in range(batch, min(batch + FLUSH, len(offsets))):
                    a, b, c, d = _four(plane, start, offsets, pair)
                    for i in range(n):
                        found, summed = count[i], total[i]
                        found, summed = _tally(found, summed, uint16(a[i] - floor[i]), span)
                        found, summed = _tally(found, summed, uint16(b[i] - floor[i]), span)
                        found, summed = _tally(found, summed, uint16(c[i] - floor[i]), span)
                        found, summed = _tally(found, summed, uint16(d[i] - floor[i]), span)
                        count[i], total[i] = found, summed
                for i in range(n):
                    all_counts[i] += count[i]
                    all_totals[i] += total[i]
    return counts, totals


@kernel
def _tally(count: uint16, total: uint16, rise: uint16, span: uint16) -> tuple[uint16, uint16]:
    return (uint16(count + 1), uint16(total + rise)) if rise < span else (count, total)


@kernel
def spread(
    shares: np.ndarray,
    levels: np.ndarray,
    low: np.ndarray,
    width: np.ndarray,
    radius: np.ndarray,
    stride: int,
    margin: int,
) -> np.ndarray:
    """For each pixel, the sum of the `shares` of the pixels whose window it fell in."""
    result = np.zeros(shares.shape, shares.dtype)
    zero = shares.dtype.type(0)
    first, end = margin * (stride + 1), levels.shape[1] - margin * (stride + 1)
    for p in range(len(levels)):
        floors, parts, span, offsets = low[p], shares[p], uint16(width[p]), _quarter_disc(radius[p], stride)
        for start in range(first, end, BLOCK):
            n, own, total = min(BLOCK, end - start), levels[p, start:], result[p, start:]
            floor, part = floors[start:], parts[start:]
            for i in range(n):
                share = part[i]
                total[i] = share if uint16(own[i] - floor[i]) < span else zero
            for pair in range(len(offsets)):
                a, b, c, d = _four(floors, start, offsets, pair)
                e, f, g, h = _four(parts, start, offsets, pair)
                for i in range(n):
                    level, summed = own[i], total[i]
                    one, two, three, four = e[i], f[i], g[i], h[i]
                    summed += one if uint16(level - a[i]) < span else zero
                    summed += two if uint16(level - b[i]) < span else zero
                    summed += three if uint16(level - c[i]) < span else zero
                    summed += four if uint16(level - d[i]) < span else zero
                    total[i] = summed
    return result
