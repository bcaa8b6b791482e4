"""Non-local means, and its gradient.

An image is a flat `(C, L)` array, `stride` values to a row, whose pixels lie between `first` and `L - first`.
Two pixels weigh the same to each other, so each pair is visited once, from the one that comes first.
`work` is rows of scratch space. Gradients come in two parts, for the first and the second pixels of the pairs, so that
one loop can add to both.
"""

import numpy as np

from squall.runtime.jit import helper, kernel
from squall.transforms.kernels.memory import LANES, scratch, whole_lines

LEAST_BLOCK = 4096

Layout = tuple[int, int, float]  # stride, first, and the cutoff of the weights' exponent


@helper
def _block(layout: Layout) -> int:
    """Pixels at a time: few enough to stay in the cache, yet many beside the rows that patches add to them."""
    return max(LEAST_BLOCK, whole_lines(layout[1] // 2))


@kernel
def _scratch(images: np.ndarray, layout: Layout) -> np.ndarray:
    return scratch(5, _block(layout) + 4 * layout[1] + 2 * LANES, images.dtype)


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
    elif count == 3:
        for i in range(n):
            result[i] = a[i] + b[i] + c[i]
    else:
        for i in range(n):
            result[i] = a[i] + b[i] if count > 1 else a[i]
        grouped = 2 + (count - 2) // 4 * 4 if count > 1 else 2
        for shift in range(2, grouped, 4):
            e, f, g, h = a[shift * step :], b[shift * step :], c[shift * step :], d[shift * step :]
            for i in range(n):
                result[i] += e[i] + f[i] + g[i] + h[i]
        for shift in range(grouped, count):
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
    window, size = 2 * reach + 1, _block(layout)
    block, place = divmod(k, window * window // 2)
    down, across = divmod(place + reach + 1, window)
    offset, begin = down * stride + across - reach, (first - reach * (stride + 1)) // LANES * LANES + block * size
    start = max(begin, first - offset)
    return start, offset, min(begin + size, length - first) - start


@helper
def _runs(reach: int, length: int, layout: Layout) -> int:
    return (length // _block(layout) + 1) * ((2 * reach + 1) ** 2 // 2)


@helper
def _add_image(
    sums: np.ndarray, work: np.ndarray, image: np.ndarray, scale: float, side: int, reach: int, layout: Layout
) -> None:
    weights = work[0]
    for k in range(_runs(reach, image.shape[1], layout)):
        start, offset, n = _pair(k, reach, image.shape[1], layout)
        if n > 0 and _weigh(work, image, start, offset, n, side, scale, layout):
            for target, source in ((start, start + offset), (start + offset, start)):
                _add_weighted(sums, weights, image, target, source, n)


@kernel
def add_neighbours(
    sums: np.ndarray,
    images: np.ndarray,
    scales: np.ndarray,
    sides: np.ndarray,
    reaches: np.ndarray,
    layout: Layout,
) -> None:
    """Add each pixel's weighted neighbours to the channels of `sums`, and their weights to one more channel."""
    work = _scratch(images, layout)
    for v in range(len(images)):
        _add_image(sums[v], work, images[v], scales[v], sides[v], reaches[v], layout)


@helper
def _pull_weights(
    pulls: np.ndarray,
    result: np.ndarray,
    weights: np.ndarray,
    grad: np.ndarray,
    image: np.ndarray,
    start: int,
    other: int,
    n: int,
) -> None:
    """The transpose of `_add_weighted`, both ways. `pulls` gets each weight times its gradient."""
    mass, other_mass = grad[-1, start:], grad[-1, other:]
    for c in range(len(image)):
        here, there, mine, theirs = grad[c, start:], grad[c, other:], image[c, start:], image[c, other:]
        near, far = result[0, c, start:], result[1, c, other:]
        for i in range(n):
            w, g, h = weights[i], here[i], there[i]
            pull = (g * theirs[i] + h * mine[i]) * w
            pulls[i] = pull + (pulls[i] if c else (mass[i] + other_mass[i]) * w)
            near[i] += w * h
            far[i] += w * g


@helper
def _pull_squares(
    result: np.ndarray, grads: np.ndarray, image: np.ndarray, start: int, other: int, n: int, scale: float
) -> float:
    """Pass on the gradient of the scaled squared differences of `n` pairs. Returns that of `scale`.

    A pair's gradient is the sum of two adjacent `grads`, which spares reads when they are summed across the patch.
    """
    factor, scale_grad = image.dtype.type(2 * scale), image.dtype.type(0)
    for c in range(len(image)):
        near, far, mine, theirs = result[0, c, start:], result[1, c, other:], image[c, start:], image[c, other:]
        for i in range(n):
            difference = mine[i] - theirs[i]
            force = (grads[i] + grads[i + 1]) * difference
            near[i] -= factor * force
            far[i] += factor * force
            scale_grad -= force * difference
    return scale_grad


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
    stride, lead = layout[0], side // 2 - 1
    early = 0 if stride % LANES else -lead % LANES  # So that the patches' corner starts a cache line.
    spill = side - 1 + early
    fence, halo, scale_grad, written = whole_lines(spill), (side - 1) * stride + spill, 0.0, _block(layout) + 1
    pulls, rows = work[3], work[4]
    for k in range(_runs(reach, image.shape[1], layout)):
        start, offset, n = _pair(k, reach, image.shape[1], layout)
        if n <= 0 or not _weigh(work, image, start, offset, n, side, scale, layout):
            continue
        if n < written:  # With zeros on both sides, summing over patches is its own transpose.
            work[3:] = 0
        written, corner = n, start - lead * (stride + 1) - early
        _pull_weights(pulls[fence:], result, work[0], grad, image, start, start + offset, n)
        _sum_shifts(rows[(side - 1) * stride :], pulls[fence - spill :], n + spill, 2, side // 2)
        _sum_shifts(work[0], rows, n + halo + 1, stride, side)
        scale_grad += _pull_squares(result, work[0], image, corner, corner + offset, n + halo, scale)
    return scale_grad


@kernel
def pull_back(
    image_grads: np.ndarray,
    scale_grads: np.ndarray,
    sum_grads: np.ndarray,
    images: np.ndarray,
    scales: np.ndarray,
    sides: np.ndarray,
    reaches: np.ndarray,
    layout: Layout,
) -> None:
    """The transpose of `add_neighbours`: add to `image_grads`, and set `scale_grads`."""
    work = _scratch(images, layout)
    for v in range(len(images)):
        scale_grads[v] = _pull_image(
            image_grads[v], sum_grads[v], work, images[v], scales[v], sides[v], reaches[v], layout
        )
