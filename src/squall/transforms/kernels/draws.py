"""Pixel noise. Arrays are flat, with a row an image."""

import numpy as np
from numpy import int32, uint32

from squall.runtime.jit import kernel

# The inverse error function's polynomials, from Giles, "Approximating the erfinv function" (2010); highest power first.
CENTRE = (
    2.81022636e-08,
    3.43273939e-07,
    -3.5233877e-06,
    -4.39150654e-06,
    0.00021858087,
    -0.00125372503,
    -0.00417768164,
    0.246640727,
    1.50140941,
)
TAILS = (
    -0.000200214257,
    0.000100950558,
    0.00134934322,
    -0.00367342844,
    0.00573950773,
    -0.0076224613,
    0.00943887047,
    1.00167406,
    2.83297682,
)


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
def to_normal(values: np.ndarray, draws: np.ndarray) -> None:
    """Turn flat `values`, which hold `log2(1 - draws**2)`, into the draws' standard normal quantiles."""
    real = values.dtype.type
    for i in range(len(values)):
        depth = values[i] * real(-np.log(2))
        central, total = depth < real(5), real(0)
        place = depth - real(2.5) if central else np.sqrt(depth) - real(3)
        for power in range(len(CENTRE)):
            total = total * place + (real(CENTRE[power]) if central else real(TAILS[power]))
        values[i] = total * draws[i] * real(np.sqrt(2))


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
