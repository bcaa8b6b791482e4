"""The lossy steps of JPEG on colour images, and the transpose of their linear part.

`to_ycbcr` and `to_rgb` are 3 x 3 matrices. Levels are centred on zero, and planes are padded to whole blocks.
"""

import numpy as np

from squall.runtime.jit import helper, kernel
from squall.transforms.kernels import NUDGE


@kernel
def round_trip(
    results: np.ndarray,
    images: np.ndarray,
    steps: np.ndarray,
    dct: np.ndarray,
    to_ycbcr: np.ndarray,
    to_rgb: np.ndarray,
) -> None:
    """Encode and decode `(N, 3, H, W)` images with the `(N, 2, 8, 8)` steps of their luma and chroma."""
    n, _, height, width = images.shape
    tall, wide = -(-height // 16) * 16, -(-width // 16) * 16
    luma, chroma = np.zeros((tall, wide), images.dtype), np.zeros((2, tall // 2, wide // 2), images.dtype)
    lines, first, second = (
        np.empty((4, wide + 2), images.dtype),
        np.empty_like(luma).ravel(),
        np.empty_like(luma).ravel(),
    )
    for v in range(n):
        _separate(luma, chroma, lines, images[v], to_ycbcr)
        _quantize(luma, first, second, steps[v, 0], dct)
        for c in range(2):
            _quantize(chroma[c], first, second, steps[v, 1], dct)
        _combine(results[v], luma, chroma, lines, to_rgb)


@helper
def _separate(luma: np.ndarray, chroma: np.ndarray, lines: np.ndarray, image: np.ndarray, matrix: np.ndarray) -> None:
    """Convert to YCbCr and halve the chroma."""
    real, (_, height, width) = image.dtype.type, image.shape
    for row in range(len(luma)):
        red, green, blue = (
            image[0, min(row, height - 1)],
            image[1, min(row, height - 1)],
            image[2, min(row, height - 1)],
        )
        for c in range(3):
            line = lines[2 * (c - 1) + row % 2] if c else luma[row]
            r, g, b, centre = matrix[c, 0], matrix[c, 1], matrix[c, 2], real(0 if c else 128)
            nudge = real(-NUDGE if c else NUDGE)
            for i in range(width):
                mixed = r * np.rint(red[i] * real(255)) + g * np.rint(green[i] * real(255))
                line[i] = np.rint(mixed + b * np.rint(blue[i] * real(255)) + nudge) - centre
            line[width:] = line[width - 1]
        for c in range(2 * (row % 2)):
            upper, lower, half = lines[2 * c], lines[2 * c + 1], chroma[c, row // 2]
            if row > height:
                for i in range(len(half)):
                    half[i] = chroma[c, row // 2 - 1, i]
                continue
            for i in range(len(half)):
                total = upper[2 * i] + upper[2 * i + 1] + lower[2 * i] + lower[2 * i + 1]
                half[i] = np.floor((total + real(1 + np.int32(i & 1))) * real(0.25))


@helper
def _mix_rows(result: np.ndarray, values: np.ndarray, length: int, count: int, basis: np.ndarray) -> None:
    """Multiply each group of eight, of `count` flat rows of that length, by `basis`."""
    for row in range(count):
        top, out, w = (row - row % 8) * length, result[row * length :], basis[row % 8]
        a, b, c, d = values[top:], values[top + length :], values[top + 2 * length :], values[top + 3 * length :]
        e, f, g, h = a[4 * length :], b[4 * length :], c[4 * length :], d[4 * length :]
        w0, w1, w2, w3, w4, w5, w6, w7 = w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]
        for i in range(length):
            out[i] = w0 * a[i] + w1 * b[i] + w2 * c[i] + w3 * d[i] + w4 * e[i] + w5 * f[i] + w6 * g[i] + w7 * h[i]


@helper
def _quantize(plane: np.ndarray, first: np.ndarray, second: np.ndarray, steps: np.ndarray, dct: np.ndarray) -> None:
    """Round the cosine coefficients of each block, in place.

    The pixels are dealt into 64 rows, one for each place in a block, so that every step runs along the blocks.
    """
    real, across = plane.dtype.type, plane.shape[1] // 8
    blocks = plane.size // 64
    for row in range(len(plane)):
        for column in range(8):
            line, dealt = plane[row, column:], first[(row % 8 * 8 + column) * blocks + row // 8 * across :]
            for i in range(across):
                dealt[i] = line[8 * i]
    _mix_rows(second, first, 8 * blocks, 8, dct[0])
    _mix_rows(first, second, blocks, 64, dct[0])
    for place in range(64):
        step, coefficients = steps[place // 8, place % 8], first[place * blocks :]
        inverse = real((1 + 1e-5) / 8 / step)
        for i in range(blocks):
            coefficients[i] = np.rint(np.rint(coefficients[i] * real(8)) * inverse) * step
    _mix_rows(second, first, 8 * blocks, 8, dct[1])
    _mix_rows(first, second, blocks, 64, dct[1])
    for i in range(plane.size):
        first[i] = min(max(np.rint(first[i] + real(NUDGE)), real(-128)), real(127))
    for row in range(len(plane)):
        for column in range(8):
            line, dealt = plane[row, column:], first[(row % 8 * 8 + column) * blocks + row // 8 * across :]
            for i in range(across):
                line[8 * i] = dealt[i]


@helper
def _other_neighbour(place: int, length: int) -> int:
    """Doubling takes three quarters from the half-size sample `place // 2`, and one quarter from this one."""
    return min(max(place // 2 + 2 * (place % 2) - 1, 0), (length - 1) // 2)


@helper
def _combine(result: np.ndarray, luma: np.ndarray, chroma: np.ndarray, lines: np.ndarray, matrix: np.ndarray) -> None:
    """Double the chroma and convert to RGB."""
    real, (_, height, width) = result.dtype.type, result.shape
    half, blend = (width + 1) // 2, lines[2]
    for row in range(height):
        for c in range(2):
            near, far, line = chroma[c, row // 2], chroma[c, _other_neighbour(row, height)], lines[c]
            for i in range(half):
                blend[i + 1] = (real(3) * near[i] + far[i]) * real(1 / 16)
            blend[0], blend[half + 1] = blend[1], blend[half]
            for i in range(half):
                line[2 * i] = np.rint(real(3) * blend[i + 1] + blend[i] + real(NUDGE))
                line[2 * i + 1] = np.rint(real(3) * blend[i + 1] + blend[i + 2] - real(NUDGE))
        for c in range(3):
            out, grey, blue, red, b, r = result[c, row], luma[row], lines[0], lines[1], matrix[c, 1], matrix[c, 2]
            for i in range(width):
                out[i] = np.rint(grey[i] + real(128) + b * blue[i] + r * red[i])


@kernel
def blur_transposed(planes: np.ndarray) -> None:
    """Apply the transpose of halving and doubling to `(P, H, W)` planes, in place."""
    real, (_, height, width) = planes.dtype.type, planes.shape
    half = (width + 1) // 2
    tall, line = np.empty(((height + 1) // 2, width), planes.dtype), np.empty(2 * half + 2, planes.dtype)
    for plane in planes:
        tall[:] = 0
        for row in range(height):
            near, far = row // 2, _other_neighbour(row, height)
            for i in range(width):
                tall[near, i] += real(3) * plane[row, i]
            for i in range(width):
                tall[far, i] += plane[row, i]
        for row in range(height):
            # The last sample of an odd side was averaged with its own copy, so it gets both halves.
            share = real(2 / 64 if row == height - 1 and height % 2 else 1 / 64)
            line[2 * half] = 0
            for i in range(width):
                line[i + 1] = tall[row // 2, i] * share
            line[0], line[2 * half + 1] = line[1], line[2 * half]
            out = plane[row]
            for i in range(width // 2):
                out[2 * i] = out[2 * i + 1] = (
                    line[2 * i] + real(3) * (line[2 * i + 1] + line[2 * i + 2]) + line[2 * i + 3]
                )
            if width % 2:
                out[width - 1] = real(2) * (line[width - 1] + real(3) * line[width])
