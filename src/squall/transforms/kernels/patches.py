"""Non-local means, and its gradient.

Images are flat `(N, C, L)` arrays, `stride` values to a row, with `margin` pixels of padding on every side.
Two pixels weigh the same to each other, so each pair is visited once, from the one that comes first.
"""

import numpy as np

from squall.transforms.kernels import kernel

BLOCK = 2048  # Pixels at a time, so that the intermediate rows stay in the first-level cache.


@kernel
def _sum_shifts(result: np.ndarray, values: np.ndarray, n: int, step: int, count: int) -> None:
    """`result[i]` is the sum of `count` values, `step` apart, from `values[i]`. The count is even."""
    a, b, c, d, e, f = (
        values,
        values[step:],
        values[2 * step :],
        values[3 * step :],
        values[4 * step :],
        values[5 * step :],
    )
    if count == 6:
        for i in range(n):
            result[i] = a[i] + b[i] + c[i] + d[i] + e[i] + f[i]
    elif count == 4:
        for i in range(n):
            result[i] = a[i] + b[i] + c[i] + d[i]
    else:
        for i in range(n):
            result[i] = a[i] + b[i]
        for shift in range(2, count):
            more = values[shift * step :]
            for i in range(n):
                result[i] += more[i]


@kernel
def _distances(
    work: np.ndarray, image: np.ndarray, start: int, offset: int, n: int, stride: int, side: int
) -> np.ndarray:
    """The squared differences of `n` patches from those `offset` farther on, in `work[0]`."""
    squares, columns = work[0], work[1]
    corner, extent = start - (side // 2 - 1) * (stride + 1), n + (side - 1) * (stride + 1)
    a, x = image[0, corner:], image[0, corner + offset :]
    if len(image) == 1:
        for i in range(extent):
            squares[i] = (a[i] - x[i]) * (a[i] - x[i])
    else:
        b, c, y, z = image[1, corner:], image[2, corner:], image[1, corner + offset :], image[2, corner + offset :]
        for i in range(extent):
            red, green, blue = a[i] - x[i], b[i] - y[i], c[i] - z[i]
            squares[i] = red * red + green * green + blue * blue
    _sum_shifts(columns, squares, n + side - 1, stride, side)
    _sum_shifts(squares, columns, n, 1, side)
    return squares


@kernel
def _weigh(weights: np.ndarray, distances: np.ndarray, n: int, scale: float, cutoff: float) -> bool:
    """Set the weights to `exp(-scale * distance)`, or to 0 past the cutoff. Returns whether any is left."""
    real = weights.dtype.type
    factor, limit, found = real(-scale / 16), real(-cutoff / 16), False
    for i in range(n):
        # A short series, squared four times, is within a thousandth of exp here, and runs on vectors.
        x = distances[i] * factor
        near = x >= limit
        x = max(x, limit)
        w = real(1) + x * (real(1) + x * (real(1 / 2) + x * (real(1 / 6) + x * real(1 / 24))))
        w *= w
        w *= w
        w *= w
        weights[i] = w * w if near else real(0)
        found |= near
    return found


@kernel
def _add_product(total: np.ndarray, weights: np.ndarray, values: np.ndarray, n: int) -> None:
    for i in range(n):
        total[i] += weights[i] * values[i]


@kernel
def _add_weighted(total: np.ndarray, mass: np.ndarray, weights: np.ndarray, values: np.ndarray, n: int) -> None:
    for i in range(n):
        weight = weights[i]
        total[i] += weight * values[i]
        mass[i] += weight


@kernel
def _offsets(reach: int, stride: int) -> np.ndarray:
    """The later half of the search window."""
    side = 2 * reach + 1
    offsets = np.empty(side * side // 2, np.int64)
    for k in range(len(offsets)):
        down, across = divmod(k + reach + 1, side)
        offsets[k] = down * stride + across - reach
    return offsets


@kernel
def add_neighbours(
    totals: np.ndarray,
    masses: np.ndarray,
    images: np.ndarray,
    scales: np.ndarray,
    sides: np.ndarray,
    reaches: np.ndarray,
    stride: int,
    margin: int,
    cutoff: float,
) -> None:
    """Add each pixel's weighted neighbours to `totals`, and their weights to `masses`."""
    first, end = margin * (stride + 1), images.shape[2] - margin * (stride + 1)
    work = np.empty((2, BLOCK + 2 * first), images.dtype)
    for v in range(len(images)):
        image, total, mass, weights = images[v], totals[v], masses[v], work[1]
        offsets = _offsets(reaches[v], stride)
        for block in range(first - reaches[v] * (stride + 1), end, BLOCK):
            for offset in offsets:
                start = max(block, first - offset)
                n, other = min(block + BLOCK, end) - start, start + offset
                if n <= 0:
                    continue
                if _weigh(weights, _distances(work, image, start, offset, n, stride, sides[v]), n, scales[v], cutoff):
                    for target, source in ((start, other), (other, start)):
                        _add_weighted(total[0, target:], mass[target:], weights, image[0, source:], n)
                        for c in range(1, len(image)):
                            _add_product(total[c, target:], weights, image[c, source:], n)


@kernel
def pull_back(
    image_grads: np.ndarray,
    scale_grads: np.ndarray,
    total_grads: np.ndarray,
    mass_grads: np.ndarray,
    images: np.ndarray,
    scales: np.ndarray,
    sides: np.ndarray,
    reaches: np.ndarray,
    stride: int,
    margin: int,
    cutoff: float,
) -> None:
    """The transpose of `add_neighbours`: add to `image_grads` and `scale_grads`."""
    real = images.dtype.type
    first, end = margin * (stride + 1), images.shape[2] - margin * (stride + 1)
    work = np.empty((2, BLOCK + 2 * first), images.dtype)
    for v in range(len(images)):
        image, result, grad, side, weights = images[v], image_grads[v], total_grads[v], sides[v], work[1]
        offsets, halo = _offsets(reaches[v], stride), (side - 1) * (stride + 1)
        fenced = np.zeros(BLOCK + 2 * halo + side, images.dtype)  # Zeros on both sides let the patch sum run backwards.
        pulls = fenced[halo:]
        for block in range(first - reaches[v] * (stride + 1), end, BLOCK):
            for offset in offsets:
                start = max(block, first - offset)
                n, other = min(block + BLOCK, end) - start, start + offset
                if n <= 0:
                    continue
                distances = _distances(work, image, start, offset, n, stride, side)
                if not _weigh(weights, distances, n, scales[v], cutoff):
                    continue
                here, there = mass_grads[v, start:], mass_grads[v, other:]
                for i in range(n):
                    pulls[i] = here[i] + there[i]
                for c in range(len(image)):
                    here, there, mine, theirs = grad[c, start:], grad[c, other:], image[c, start:], image[c, other:]
                    for i in range(n):
                        pulls[i] += here[i] * theirs[i] + there[i] * mine[i]
                    _add_product(result[c, start:], weights, there, n)
                    _add_product(result[c, other:], weights, here, n)
                scale_grad = real(0)
                for i in range(n):
                    pulls[i] *= weights[i]
                    scale_grad -= pulls[i] * distances[i]
                scale_grads[v] += scale_grad
                pulls[n:BLOCK] = 0
                _sum_shifts(work[1], fenced, n + halo + side - 1, stride, side)
                _sum_shifts(work[0], work[1], n + halo, 1, side)
                corner = start - (side // 2 - 1) * (stride + 1)
                _push_apart(result, image, work, corner, offset, n + halo, real(-2 * scales[v]))


@kernel
def _push_apart(
    result: np.ndarray, image: np.ndarray, work: np.ndarray, start: int, offset: int, n: int, factor: float
) -> None:
    """Take the gradient of the squared differences, in `work[0]`, back to the two pixels of each."""
    grad, force = work[0], work[1]
    for c in range(len(image)):
        mine, theirs, here, there = (
            image[c, start:],
            image[c, start + offset :],
            result[c, start:],
            result[c, start + offset :],
        )
        for i in range(n):
            push = factor * grad[i] * (mine[i] - theirs[i])
            force[i] = push
            here[i] += push
        for i in range(n):
            there[i] -= force[i]
