"""Winograd's F(2x2, 3x3) on channels-last images (Lavin and Gray, 2016).

A tile of 2 x 2 outputs is Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A, where x holds its 4 x 4 inputs: 16 products in place of 36. A
vector holds 16 channels, and the tiles go through in groups of 16, whose sums for one product fill 16 registers.
"""

from functools import partial
from typing import Any

import numpy as np
import torch

from squall.runtime.jit import helper, kernel
from squall.runtime.winograd import LANES
from squall.runtime.winograd.vectors import add_product, full, gated, gather, load, paired, per_word, prefetch, store

GROUP, PRODUCTS = 16, 16
# AVX2 has room for the sums of only four tiles at a time.
NARROW = torch.backends.cpu.get_cpu_capability() == "AVX2"
# From one product's numbers to the next, in a scratch array of shape (channels / LANES, PRODUCTS, GROUP, LANES).
PLANE = GROUP * LANES

# What becomes of the sums: a bias and images to add, images whose zeros they take on, and whether a ReLU follows. An
# empty array stands for none.
Ending = tuple[np.ndarray, np.ndarray, np.ndarray, bool]

inlined = partial(helper, forceinline=True)


@inlined
def times_g(a: Any, b: Any, c: Any) -> Any:
    return a, (a + c + b) * full(0.5), (a + c - b) * full(0.5), c


@inlined
def times_b(a: Any, b: Any, c: Any, d: Any) -> Any:
    return a - c, b + c, c - b, b - d


@inlined
def times_a(a: Any, b: Any, c: Any, d: Any) -> Any:
    return a + b + c, b - c - d


@inlined
def store_four(array: np.ndarray, at: int, step: int, values: Any) -> None:
    store(array, at, values[0])
    store(array, at + step, values[1])
    store(array, at + 2 * step, values[2])
    store(array, at + 3 * step, values[3])


@inlined
def filter_row(weight: np.ndarray, at: int, along: int, across: int) -> Any:
    return times_g(
        gather(weight, at, across), gather(weight, at + along, across), gather(weight, at + 2 * along, across)
    )


@inlined
def transform_filter(weight: np.ndarray, at: int, along: int, across: int, out: np.ndarray, to: int, step: int) -> None:
    """G w Gᵀ for 16 filters that lie `across` apart. A filter's nine numbers lie `along` apart."""
    a, b = filter_row(weight, at, along, across), filter_row(weight, at + 3 * along, along, across)
    c = filter_row(weight, at + 6 * along, along, across)
    store_four(out, to, 4 * step, times_g(a[0], b[0], c[0]))
    store_four(out, to + step, 4 * step, times_g(a[1], b[1], c[1]))
    store_four(out, to + 2 * step, 4 * step, times_g(a[2], b[2], c[2]))
    store_four(out, to + 3 * step, 4 * step, times_g(a[3], b[3], c[3]))


@kernel
def transform_filters(weight: np.ndarray, transposed: bool, like: np.ndarray) -> np.ndarray:
    """The filters for images of the type of `like`, as `(outputs / LANES, PRODUCTS, words of inputs, LANES)`.

    `transposed` gives those of the backward pass: flipped, and with inputs and outputs exchanged.
    """
    outputs, inputs, across, onward, along = len(weight), weight.shape[1], 9 * weight.shape[1], 9, 1
    if transposed:
        outputs, inputs, across, onward, along = inputs, outputs, onward, across, -1
    count = inputs // per_word(like)
    filters = aligned(outputs * PRODUCTS * count, np.float32).reshape(outputs // LANES, PRODUCTS, count, LANES)
    pair = aligned(2 * PRODUCTS * LANES, np.float32)
    for block in range(len(filters)):
        for word in range(count):
            for half in range(per_word(like)):
                at = block * LANES * across + (word * per_word(like) + half) * onward + 8 * transposed
                transform_filter(weight, at, along, across, pair, half * PRODUCTS * LANES, LANES)
            for product in range(PRODUCTS):
                value = load(pair, product * LANES)
                if per_word(like) == 2:
                    value = paired(value, load(pair, (PRODUCTS + product) * LANES))
                store(filters, ((block * PRODUCTS + product) * count + word) * LANES, value)
    return filters


@kernel
def aligned(size: int, dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    spare = np.zeros(size + 32, dtype)
    return spare[-np.intp(spare.ctypes.data) % 64 // spare.itemsize :][:size]


@inlined
def input_column(x: np.ndarray, at: int, row: int, inside: bool) -> Any:
    """Bᵀ times the four pixels from the one above `at` downwards. Those off the image are zeros."""
    _, height, width, channels = x.shape
    line, zero = width * channels, full(0)
    if not inside:
        return zero, zero, zero, zero
    return times_b(
        load(x, at - line) if row > 0 else zero,
        load(x, at),
        load(x, at + line) if row + 1 < height else zero,
        load(x, at + 2 * line) if row + 2 < height else zero,
    )


@inlined
def transform_inputs(x: np.ndarray, corners: np.ndarray, inputs: np.ndarray) -> None:
    """Bᵀ x B for each tile of a group. A tile shares two of its four columns with the one before."""
    _, _, width, channels = x.shape
    c = d = input_column(x, 0, 0, False)
    for block in range(channels // LANES):
        for tile in range(len(corners)):
            pixel, row, column = corners[tile, 0], corners[tile, 1], corners[tile, 2]
            at, to = pixel * channels + block * LANES, block * PRODUCTS * PLANE + tile * LANES
            a, b = c, d
            if tile == 0 or column == 0:
                a, b = input_column(x, at - channels, row, column > 0), input_column(x, at, row, True)
            c = input_column(x, at + channels, row, column + 1 < width)
            d = input_column(x, at + 2 * channels, row, column + 2 < width)
            store_four(inputs, to, PLANE, times_b(a[0], b[0], c[0], d[0]))
            store_four(inputs, to + 4 * PLANE, PLANE, times_b(a[1], b[1], c[1], d[1]))
            store_four(inputs, to + 8 * PLANE, PLANE, times_b(a[2], b[2], c[2], d[2]))
            store_four(inputs, to + 12 * PLANE, PLANE, times_b(a[3], b[3], c[3], d[3]))


@inlined
def add_four(totals: Any, weights: Any, inputs: np.ndarray, at: int) -> Any:
    return (
        add_product(totals[0], weights, inputs, at),
        add_product(totals[1], weights, inputs, at + LANES),
        add_product(totals[2], weights, inputs, at + 2 * LANES),
        add_product(totals[3], weights, inputs, at + 3 * LANES),
    )


@inlined
def multiply(inputs: np.ndarray, filters: np.ndarray, block: int, product: int, sums: np.ndarray) -> None:
    """One product of each tile, summed over the input channels, for one block of output channels."""
    count, zero, words = filters.shape[2], full(0), LANES // per_word(inputs)
    a = b = c = d = (zero, zero, zero, zero)
    for source in range(count // words):
        for word in range(words):
            weights = load(filters, ((block * PRODUCTS + product) * count + source * words + word) * LANES)
            at = (source * PRODUCTS + product) * PLANE + word * per_word(inputs)
            a, b = add_four(a, weights, inputs, at), add_four(b, weights, inputs, at + 4 * LANES)
            c, d = add_four(c, weights, inputs, at + 8 * LANES), add_four(d, weights, inputs, at + 12 * LANES)
    store_four(sums, product * PLANE, LANES, a)
    store_four(sums, product * PLANE + 4 * LANES, LANES, b)
    store_four(sums, product * PLANE + 8 * LANES, LANES, c)
    store_four(sums, product * PLANE + 12 * LANES, LANES, d)


@inlined
def multiply_narrow(inputs: np.ndarray, filters: np.ndarray, block: int, product: int, sums: np.ndarray) -> None:
    """`multiply` in float32, for four tiles at a time."""
    count, zero = filters.shape[2], full(0)
    for first in range(0, PLANE, 4 * LANES):
        totals = (zero, zero, zero, zero)
        for source in range(count // LANES):
            for word in range(LANES):
                weights = load(filters, ((block * PRODUCTS + product) * count + source * LANES + word) * LANES)
                totals = add_four(totals, weights, inputs, (source * PRODUCTS + product) * PLANE + first + word)
        store_four(sums, product * PLANE + first, LANES, totals)


@inlined
def sum_row(sums: np.ndarray, at: int) -> Any:
    a, b = load(sums, at), load(sums, at + PLANE)
    return times_a(a, b, load(sums, at + 2 * PLANE), load(sums, at + 3 * PLANE))


@inlined
def finish(out: np.ndarray, to: int, value: Any, ending: Ending) -> None:
    _, added, gate, rectify = ending
    if added.size:
        value = value + load(added, to)
    if gate.size:
        value = gated(value, load(gate, to))
    store(out, to, gated(value, value) if rectify else value)


@inlined
def transform_outputs(sums: np.ndarray, corners: np.ndarray, block: int, ending: Ending, out: np.ndarray) -> None:
    """Aᵀ m A for each tile of a group."""
    _, height, width, channels = out.shape
    shift = load(ending[0], block * LANES) if ending[0].size else full(0)
    for tile in range(len(corners)):
        pixel, row, column = corners[tile, 0], corners[tile, 1], corners[tile, 2]
        a, b = sum_row(sums, tile * LANES), sum_row(sums, tile * LANES + 4 * PLANE)
        c, d = sum_row(sums, tile * LANES + 8 * PLANE), sum_row(sums, tile * LANES + 12 * PLANE)
        left, right = times_a(a[0], b[0] + shift, c[0], d[0]), times_a(a[1], b[1] + shift, c[1], d[1])
        to = pixel * channels + block * LANES
        finish(out, to, left[0], ending)
        if column + 1 < width:
            finish(out, to + channels, right[0], ending)
        if row + 1 < height:
            finish(out, to + width * channels, left[1], ending)
            if column + 1 < width:
                finish(out, to + (width + 1) * channels, right[1], ending)


@kernel
def convolve(x: np.ndarray, filters: np.ndarray, ending: Ending, out: np.ndarray, first: int, last: int) -> None:
    """Fill the rows of tiles from `first` to `last`, counted through all the images of `out`, `(N, H, W, C)`."""
    _, height, width, channels = x.shape
    inputs, sums = aligned(channels * PRODUCTS * GROUP, x.dtype), aligned(PRODUCTS * PLANE, np.float32)
    corners, count = np.empty((GROUP, 3), np.intp), 0
    for strip in range(first, last):
        image, row = divmod(strip, (height + 1) // 2)
        for column in range(0, width, 2):
            corners[count] = (image * height + 2 * row) * width + column, 2 * row, column
            count += 1
            if count == GROUP or (strip == last - 1 and column + 2 >= width):
                convolve_group(x, filters, ending, out, corners[:count], inputs, sums)
                count = 0


@helper
def convolve_group(
    x: np.ndarray,
    filters: np.ndarray,
    ending: Ending,
    out: np.ndarray,
    corners: np.ndarray,
    inputs: np.ndarray,
    sums: np.ndarray,
) -> None:
    """`corners` has a row a tile: the number of its first pixel, and that pixel's row and column."""
    transform_inputs(x, corners, inputs)
    # The products keep the processor busy and memory idle, so a later group's pixels are fetched meanwhile.
    ahead = corners[0, 0] + corners[0, 2] + 8 * GROUP + x.shape[2]
    extra = ending[1] if ending[1].size else ending[2] if ending[2].size else out
    for block in range(len(filters)):
        for product in range(PRODUCTS):
            for part in range(0, 4 * LANES, LANES * per_word(x)):
                at = (block * PRODUCTS + product) * 4 * LANES + part
                prefetch(x, ahead * x.shape[3] + at)
                prefetch(out, ahead * out.shape[3] + at)
                prefetch(extra, ahead * out.shape[3] + at)
            if NARROW:
                multiply_narrow(inputs, filters, block, product, sums)
            else:
                multiply(inputs, filters, block, product, sums)
        transform_outputs(sums, corners, block, ending, out)
