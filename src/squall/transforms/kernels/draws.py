"""Pixel noise. Arrays are flat, with a row an image."""

import numpy as np
from numpy import int32, uint32

from squall.transforms.kernels import kernel


@kernel
def fill_uniform(draws: np.ndarray, keys: np.ndarray, factors: tuple[int, int]) -> None:
    """Hash each position with its row's two keys, into (-1, 1)."""
    real = draws.dtype.type
    for row in range(len(draws)):
        stride, start = uint32(keys[row, 0] | 1), uint32(keys[row, 1])
        for i in range(draws.shape[1]):
            bits = uint32(uint32(i) * stride + start)
            bits = uint32(uint32(bits ^ (bits >> uint32(16))) * uint32(factors[0]))
            bits = uint32(uint32(bits ^ (bits >> uint32(15))) * uint32(factors[1]))
            draws[row, i] = (real(int32(int32(bits) >> 8)) + real(0.5)) * real(2.0**-23)


@kernel
def count_rare_events(counts: np.ndarray, rates: np.ndarray, draws: np.ndarray, rare: float, most: int) -> None:
    """Where the rate is below `rare`, set the count to the exact Poisson quantile of the draw, up to `most`."""
    for row in range(len(counts)):
        for i in range(counts.shape[1]):
            rate = rates[row, i]
            if rate < rare:
                left, term, count = (draws[row, i] + 1) / 2 * np.exp(rate) - 1, 1.0, 0
                while left > 0 and count < most:
                    count += 1
                    term *= rate / count
                    left -= term
                counts[row, i] = count
