"""The jpeg group: what libjpeg's encoder and decoder do to an image, without the lossless steps in between."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from squall.transforms.color import YCBCR_FROM_RGB
from squall.transforms.ops import mix_channels, round_, straight_through, upload
from squall.transforms.parameters import Integers
from squall.transforms.transform import Transform

# The quantisation tables of the JPEG standard (ITU-T T.81, annex K), which libjpeg uses at quality 50.
LUMA_TABLE = np.array(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
)
CHROMA_TABLE = np.pad(
    [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]], (0, 4), constant_values=99
)
DCT = np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8) * np.sqrt([1 / 8] + [1 / 4] * 7)[:, None]
PAIRED_DCT = np.kron(np.eye(2), DCT)  # Rows of two blocks fill a vector, which more than makes up for the zeros.
RGB_FROM_YCBCR = np.linalg.inv(YCBCR_FROM_RGB)


def jpeg(images: Tensor, quality: Tensor) -> Tensor:
    """Compress and decompress, with colour at half resolution (4:2:0)."""
    channels, height, width = images.shape[1:]
    levels = _extend(round_(images * 255).sub_(128), 2, 16)
    if channels == 1:
        return (_quantize(levels, LUMA_TABLE, quality)[..., :height, :width] + 128) / 255

    luma, chroma = round_(mix_channels(YCBCR_FROM_RGB, levels)).split([1, 2], 1)
    luma = _quantize(luma, LUMA_TABLE, quality)
    chroma = _quantize(_halve(chroma), CHROMA_TABLE, quality)[..., : (height + 1) // 2, : (width + 1) // 2]
    chroma = round_(F.interpolate(chroma, scale_factor=2, mode="bilinear"))
    decoded = torch.cat([luma[..., :height, :width], chroma[..., :height, :width]], 1)
    return round_(mix_channels(RGB_FROM_YCBCR, decoded).add_(128)).div_(255)


def _extend(planes: Tensor, rows: int, columns: int) -> Tensor:
    """Repeat the last row and column up to a multiple of `rows` and of `columns`."""
    down, across = -planes.shape[2] % rows, -planes.shape[3] % columns
    return F.pad(planes, (0, across, 0, down), mode="replicate") if down or across else planes


def _halve(planes: Tensor) -> Tensor:
    """Average 2 x 2 blocks. Like libjpeg, round halves down in even columns and up in odd ones."""
    row_pairs = torch.add(*planes.unflatten(2, (-1, 2)).unbind(3))
    sums = torch.add(*row_pairs.unflatten(3, (-1, 2)).unbind(4))
    nudges = upload(np.arange(sums.shape[3]) % 2 / 4 - 1 / 8, planes)
    return round_(torch.add(nudges, sums, alpha=1 / 4))


def _quantize(planes: Tensor, table: np.ndarray, quality: Tensor) -> Tensor:
    """Round the cosine coefficients of each 8 x 8 block. With the rounding passed through, this is the identity."""
    planes = _extend(planes, 8, 8)
    n, channels, height, width = planes.shape
    grade = quality.numpy()[:, None, None]
    percent = np.where(grade < 50, 5000 // grade, 200 - 2 * grade)
    steps = upload(np.tile(((table * percent + 50) // 100).clip(1, 255), width // 8)[:, None], planes)
    dct = upload(PAIRED_DCT, planes)

    def transform_blocks(values: Tensor, basis: Tensor) -> Tensor:
        return basis[:8, :8] @ (values.reshape(-1, 16) @ basis.T).view(n, -1, 8, width)

    # libjpeg first rounds to eighths. That makes exact halves of a step common, and it rounds those away from zero.
    eighths = transform_blocks(planes.detach(), dct * 8**0.5).round_()
    coefficients = eighths.mul_((1 + 1e-5) / 8 / steps).round_().mul_(steps)
    decoded = transform_blocks(coefficients, dct.T).round_().clamp_(-128, 127)
    return straight_through(decoded.view(n, channels, height, width), planes)


TRANSFORMS = [Transform("jpeg", "jpeg", jpeg, {"quality": Integers(55, 95, limits=(1, 100))})]
