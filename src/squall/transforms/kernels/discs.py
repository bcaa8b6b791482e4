"""Counts and sums over a disc around each pixel.

Planes are flat `(P, L)` arrays, `stride` values to a row, with `margin` pixels of padding on every side. Levels are
16-bit, so that a vector holds many; the casts tell the compiler that nothing wider is needed.
"""

import numpy as np
from numpy import int16, uint16

from squall.runtime.jit import helper, kernel
from squall.transforms.kernels.memory import LANES, scratch

BLOCK = 2048  # Pixels at a time, so that their running sums stay in the first-level cache.
FLUSH = 64  # This many times four 8-bit levels fit a 16-bit sum.
LARGE_RADIUS = 8


@kernel
def _quarter_disc(radius: int, stride: int) -> np.ndarray:
    """Pairs of offsets that, with their negatives and the centre, make up the disc. Row by row, to suit the cache."""
    offsets, count = np.empty((radius * (radius + 1), 2), np.int64), 0
    for down in range(radius + 1):
        for across in range(1, radius + 1):
            if down * down + across * across <= radius * radius:
                offsets[count, 0] = down * stride + across
                offsets[count, 1] = down * stride - across if down else across * stride
                count += 1
    return offsets[:count]


@kernel
def medians(levels: np.ndarray, radius: np.ndarray, stride: int, margin: int) -> np.ndarray:
    """The median level, found bit by bit: the greatest that has at most half of the disc below it."""
    result = np.zeros(levels.shape, int16)
    tallies, trial = scratch(2, BLOCK, uint16), scratch(1, BLOCK, int16)[0]
    below, half = tallies[0], tallies[1]
    first, end = margin * (stride + 1), levels.shape[1] - margin * (stride + 1)
    for p in range(len(levels)):
        plane, offsets = levels[p], _quarter_disc(radius[p], stride)
        for start in range(first, end, BLOCK):
            n, median = min(BLOCK, end - start), result[p, start:]
            trial[:] = 256
            _count_below(half, trial, plane, start, n, offsets)
            for i in range(n):
                half[i], trial[i] = half[i] >> 1, 128
            for bit in range(7, -1, -1):
                _count_below(below, trial, plane, start, n, offsets)
                step, next_step = int16(1 << bit), int16(1 << bit >> 1)
                for i in range(n):
                    settled = int16(trial[i] - step * (below[i] > half[i]))
                    median[i], trial[i] = settled, settled + next_step
    return result


@helper
def _count_below(
    below: np.ndarray, trial: np.ndarray, plane: np.ndarray, start: int, n: int, offsets: np.ndarray
) -> None:
    own = plane[start:]
    for i in range(n):
        below[i] = own[i] < trial[i]
    for pair in range(len(offsets)):
        u, v = offsets[pair, 0], offsets[pair, 1]
        a, b, c, d = plane[start + u :], plane[start - u :], plane[start + v :], plane[start - v :]
        for i in range(n):
            t = trial[i]
            below[i] += uint16(a[i] < t) + uint16(b[i] < t) + uint16(c[i] < t) + uint16(d[i] < t)


@kernel
def window_sums(
    levels: np.ndarray, low: np.ndarray, width: np.ndarray, radius: np.ndarray, stride: int, margin: int
) -> tuple[np.ndarray, np.ndarray]:
    """How many of the disc's levels lie in `[low, low + width)`, and by how much they exceed `low` in all."""
    counts, totals = np.zeros(levels.shape, np.int32), np.zeros(levels.shape, np.int32)
    tallies = scratch(2, BLOCK, uint16)
    count, total = tallies[0], tallies[1]
    first, end = margin * (stride + 1), levels.shape[1] - margin * (stride + 1)
    for p in range(len(levels)):
        plane, span, offsets = levels[p], uint16(width[p]), _quarter_disc(radius[p], stride)
        for start in range(first, end, BLOCK):
            n, own, floor = min(BLOCK, end - start), plane[start:], low[p, start:]
            all_counts, all_totals = counts[p, start:], totals[p, start:]
            for i in range(n):
                all_counts[i], all_totals[i] = _tally(uint16(0), uint16(0), own[i] - floor[i], span)
            for batch in range(0, len(offsets), FLUSH):
                _tally_around(count, total, plane, floor, span, start, n, offsets[batch : batch + FLUSH])
                for i in range(n):
                    all_counts[i] += count[i]
                    all_totals[i] += total[i]
    return counts, totals


@helper
def _tally_around(
    count: np.ndarray,
    total: np.ndarray,
    plane: np.ndarray,
    low: np.ndarray,
    width: int,
    start: int,
    n: int,
    offsets: np.ndarray,
) -> None:
    for i in range(n):
        count[i] = total[i] = 0
    for pair in range(len(offsets)):
        u, v = offsets[pair, 0], offsets[pair, 1]
        a, b, c, d = plane[start + u :], plane[start - u :], plane[start + v :], plane[start - v :]
        for i in range(n):
            found, summed = _tally(count[i], total[i], a[i] - low[i], width)
            found, summed = _tally(found, summed, b[i] - low[i], width)
            found, summed = _tally(found, summed, c[i] - low[i], width)
            count[i], total[i] = _tally(found, summed, d[i] - low[i], width)


@helper
def _tally(count: uint16, total: uint16, rise: int, width: int) -> tuple[uint16, uint16]:
    """Count a level that is `rise` above the window's floor. One below the window wraps around to far above it."""
    return (uint16(count + 1), uint16(total + uint16(rise))) if uint16(rise) < width else (count, total)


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
    """For each pixel, the sum of the `shares` of the pixels whose window it fell in.

    Reading the shares takes most of the time, so a large disc is dealt into parts that can all start on a cache line.
    """
    result, total = np.zeros(shares.shape, shares.dtype), scratch(1, BLOCK, shares.dtype)[0]
    first, end = margin * (stride + 1), levels.shape[1] - margin * (stride + 1)
    for p in range(len(levels)):
        quarter, period = _quarter_disc(radius[p], stride), LANES if radius[p] >= LARGE_RADIUS else 1
        for phase in range(period):
            offsets = _in_phase(quarter, phase, period)
            if not len(offsets):
                continue
            early = min((p * levels.shape[1] + first + phase) % period, first + min(offsets.min(), 0))
            for start in range(first - early, end, BLOCK):
                n, target = min(BLOCK, end - start), result[p, start:]
                _collect(total[:n], shares[p], levels[p, start:], low[p], uint16(width[p]), start, offsets)
                for i in range(n):
                    target[i] += total[i]
    return result


@kernel
def _in_phase(quarter: np.ndarray, phase: int, period: int) -> np.ndarray:
    """The whole disc's offsets that leave the remainder `phase` when divided by `period`."""
    offsets, count = np.zeros(2 * quarter.size + 1, np.int64), int(phase == 0)
    for offset in quarter.flat:
        for signed in (offset, -offset):
            if signed % period == phase:
                offsets[count] = signed
                count += 1
    return offsets[:count]


@helper
def _collect(
    total: np.ndarray, shares: np.ndarray, own: np.ndarray, low: np.ndarray, width: int, start: int, offsets: np.ndarray
) -> None:
    for i in range(len(total)):
        total[i] = 0
    odd = len(offsets) % 4
    for k in range(odd):
        a, e = low[start + offsets[k] :], shares[start + offsets[k] :]
        for i in range(len(total)):
            total[i] += _due(e[i], own[i] - a[i], width)
    for k in range(odd, len(offsets), 4):
        s, t, u, v = start + offsets[k], start + offsets[k + 1], start + offsets[k + 2], start + offsets[k + 3]
        a, b, c, d = low[s:], low[t:], low[u:], low[v:]
        e, f, g, h = shares[s:], shares[t:], shares[u:], shares[v:]
        for i in range(len(total)):
            summed = total[i] + _due(e[i], own[i] - a[i], width) + _due(f[i], own[i] - b[i], width)
            total[i] = summed + _due(g[i], own[i] - c[i], width) + _due(h[i], own[i] - d[i], width)


@helper
def _due(share: np.floating, rise: int, width: int) -> np.floating:
    return share if uint16(rise) < width else np.float32(0)
