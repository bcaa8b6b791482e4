"""Non-local means, and its gradient.

An image is a flat `(C, L)` array, `stride` values to a row, whose pixels lie between `first` and `L - first`.
Two pixels weigh the same to each other, so each pair is visited once, from the one that comes first.
`work` is four rows of scratch space.
"""

import numpy as np

from squall.transforms.kernels import helper, kernel

BLOCK = 2048  # Pixels at a time, so that the scratch rows stay in the first-level cache.
LANES = 16  # Blocks start on a multiple of this, as vectors are read fastest from there.

Layout = tuple[int, int, float]  # stride, first, and the cutoff of the weights' exponent


@helper
def _sum_shifts(result: np.ndarray, values: np.ndarray, n: int, step: int, count: int) -> None:
    """`result[i]` is the sum of `count` values, `step` apart, from `values[i]`."""
    a, b, c, d = values, values[step:], values[2 * step :], values[3 * step :]
    if count == 6:
        e, f = values[4 * step :], values[5 * step :]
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


@helper
def _weigh(
    work: np.ndarray, image: np.ndarray, start: int, offset: int, n: int, side: int, scale: float, layout: Layout
) -> bool:
    """Weigh `n` patches against those `offset` farther on, into `work[0]`. Returns whether any weight is above zero."""
    real, (stride, _, cutoff) = work.dtype.type, layout
    squares, columns, weights = work[0], work[1], work[0]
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

    # The sum across the patch shares a loop with the weights, whose arithmetic hides the time of its reads.
    a, b, c, d, e, f = columns, columns[1:], columns[2:], columns[3:], columns[4:], columns[5:]
    if side > 6:
        _sum_shifts(work[2], f, n, 1, side - 5)
        f = work[2]
    factor, limit, found = real(-scale / 16), real(-cutoff / 16), False
    for i in range(n):
        distance = a[i] + b[i]
        if side > 2:
            distance += c[i] + d[i]
        if side > 4:
            distance += e[i] + f[i]
        # A short series, squared four times, is within a thousandth of exp here, and runs on vectors.
        exponent = distance * factor
        t = max(exponent, limit)
        w = real(1) + t * (real(1) + t * (real(1 / 2) + t * (real(1 / 6) + t * real(1 / 24))))
        w *= w
        w *= w
        w *= w
        weights[i] = w * w if exponent >= limit else real(0)
        found |= exponent >= limit
    return found


@helper
def _add_product(total: np.ndarray, weights: np.ndarray, values: np.ndarray, n: int) -> None:
    for i in range(n):
        total[i] += weights[i] * values[i]


@helper
def _add_weighted(sums: np.ndarray, weights: np.ndarray, image: np.ndarray, target: int, source: int, n: int) -> None:
    a, x, mass = sums[0, target:], image[0, source:], sums[-1, target:]
    if len(image) == 1:
        for i in range(n):
            w = weights[i]
            a[i], mass[i] = a[i] + w * x[i], mass[i] + w
    else:
        b, c, y, z = sums[1, target:], sums[2, target:], image[1, source:], image[2, source:]
        for i in range(n):
            w = weights[i]
            a[i], b[i], c[i], mass[i] = a[i] + w * x[i], b[i] + w * y[i], c[i] + w * z[i], mass[i] + w


@helper
def _pair(k: int, reach: int, length: int, layout: Layout) -> tuple[int, int, int]:
    """The start, offset and length of the `k`th run of pairs; a block goes through all its offsets before the next."""
    stride, first, _ = layout
    window = 2 * reach + 1
    block, place = divmod(k, window * window // 2)
    down, across = divmod(place + reach + 1, window)
    offset, begin = down * stride + across - reach, (first - reach * (stride + 1)) // LANES * LANES + block * BLOCK
    start = max(begin, first - offset)
    return start, offset, min(begin + BLOCK, length - first) - start


@helper
def _runs(reach: int, length: int) -> int:
    return (length // BLOCK + 1) * ((2 * reach + 1) ** 2 // 2)


@helper
def _add_image(
    sums: np.ndarray, work: np.ndarray, image: np.ndarray, scale: float, side: int, reach: int, layout: Layout
) -> None:
    weights = work[0]
    for k in range(_runs(reach, image.shape[1])):
        start, offset, n = _pair(k, reach, image.shape[1], layout)
        if n > 0 and _weigh(work, image, start, offset, n, side, scale, layout):
            for target, source in ((start, start + offset), (start + offset, start)):
                _add_weighted(sums, weights, image, target, source, n)


@kernel
def add_neighbours(
    sums: np.ndarray,
    work: np.ndarray,
    images: np.ndarray,
    scales: np.ndarray,
    sides: np.ndarray,
    reaches: np.ndarray,
    layout: Layout,
) -> None:
    """Add each pixel's weighted neighbours to the channels of `sums`, and their weights to one more channel."""
    for v in range(len(images)):
        _add_image(sums[v], work, images[v], scales[v], sides[v], reaches[v], layout)


@helper
def _pull_image(
    result: np.ndarray,
    grad: np.ndarray,
    work: np.ndarray,
    image: np.ndarray,
    scale: float,
    side: int,
    reach: int,
    layout: Layout,
) -> float:
    real, stride = work.dtype.type, layout[0]
    halo, scale_grad = (side - 1) * (stride + 1), 0.0
    weights, fenced = work[0], work[3]
    fenced[:] = 0  # With zeros on both sides, summing over patches is its own transpose.
    pulls = fenced[halo:]
    for k in range(_runs(reach, image.shape[1])):
        start, offset, n = _pair(k, reach, image.shape[1], layout)
        if n <= 0 or not _weigh(work, image, start, offset, n, side, scale, layout):
            continue
        other = start + offset
        here, there = grad[-1, start:], grad[-1, other:]
        for i in range(n):
            pulls[i] = here[i] + there[i]
        for c in range(len(image)):
            here, there, mine, theirs = grad[c, start:], grad[c, other:], image[c, start:], image[c, other:]
            for i in range(n):
                pulls[i] += here[i] * theirs[i] + there[i] * mine[i]
            _add_product(result[c, start:], weights, there, n)
            _add_product(result[c, other:], weights, here, n)
        for i in range(n):
            pulls[i] *= weights[i]
        pulls[n:BLOCK] = 0

        square_grads, forces, factor = work[0], work[1], real(-2 * scale)
        _sum_shifts(work[1], fenced, n + halo + side - 1, stride, side)
        _sum_shifts(square_grads, work[1], n + halo, 1, side)
        corner = start - (side // 2 - 1) * (stride + 1)
        for c in range(len(image)):
            here, there = result[c, corner:], result[c, corner + offset :]
            mine, theirs = image[c, corner:], image[c, corner + offset :]
            run_grad = real(0)
            for i in range(n + halo):
                difference = mine[i] - theirs[i]
                run_grad -= square_grads[i] * difference * difference
                force = factor * square_grads[i] * difference
                forces[i] = force
                here[i] += force
            for i in range(n + halo):
                there[i] -= forces[i]
            scale_grad += run_grad
    return scale_grad


@kernel
def pull_back(
    image_grads: np.ndarray,
    scale_grads: np.ndarray,
    sum_grads: np.ndarray,
    work: np.ndarray,
    images: np.ndarray,
    scales: np.ndarray,
    sides: np.ndarray,
    reaches: np.ndarray,
    layout: Layout,
) -> None:
    """The transpose of `add_neighbours`: add to `image_grads`, and set `scale_grads`."""
    for v in range(len(images)):
        scale_grads[v] = _pull_image(
            image_grads[v], sum_grads[v], work, images[v], scales[v], sides[v], reaches[v], layout
        )
