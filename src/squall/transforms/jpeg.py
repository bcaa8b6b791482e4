"""The jpeg group: what libjpeg's encoder and decoder do to an image, without the lossless steps in between."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from squall.transforms import kernels
from squall.transforms.color import YCBCR_FROM_RGB
from squall.transforms.kernels import NUDGE
from squall.transforms.ops import mix_channels, round_, straight_through, upload, with_gradient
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
TABLES = np.array([LUMA_TABLE, CHROMA_TABLE])
DCT = np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8) * np.sqrt([1 / 8] + [1 / 4] * 7)[:, None]
RGB_FROM_YCBCR = np.linalg.inv(YCBCR_FROM_RGB)


def jpeg(images: Tensor, quality: Tensor) -> Tensor:
    """Compress and decompress, with colour at half resolution (4:2:0). Only that halving shows in the gradient."""
    grade = quality.numpy()[:, None, None, None]
    percent = np.where(grade < 50, 5000 // grade, 200 - 2 * grade)
    steps = upload(((TABLES * percent + 50) // 100).clip(1, 255), images)
    return (_with_kernels if kernels.serve(images) and images.shape[1] == 3 else _with_tensors)(images, steps)


def _with_kernels(images: Tensor, steps: Tensor) -> Tensor:
    codec, plain = kernels.load("codec"), images.detach().numpy()
    constants = [matrix.astype(plain.dtype) for matrix in (np.array([DCT, DCT.T]), YCBCR_FROM_RGB, RGB_FROM_YCBCR)]
    levels = torch.empty_like(images)
    codec.round_trip(levels.numpy(), plain, steps.numpy(), *constants)

    def pull_back(grad: Tensor) -> Tensor:
        ycbcr = mix_channels(RGB_FROM_YCBCR.T, grad)
        for chroma in ycbcr.numpy()[:, 1:]:
            codec.blur_transposed(chroma)
        return mix_channels(YCBCR_FROM_RGB.T, ycbcr)

    return with_gradient(levels.div_(255), pull_back, images)


def _with_tensors(images: Tensor, steps: Tensor) -> Tensor:
    channels, height, width = images.shape[1:]
    levels = _extend(round_(images * 255).sub_(128), 2, 16)
    if channels == 1:
        return (_quantize(levels, steps[:, 0])[..., :height, :width] + 128) / 255

    nudges = upload(np.array([NUDGE, -NUDGE, -NUDGE])[:, None, None], images)
    luma, chroma = round_(mix_channels(YCBCR_FROM_RGB, levels).add_(nudges)).split([1, 2], 1)
    luma = _quantize(luma, steps[:, 0])
    chroma = _quantize(_halve(chroma), steps[:, 1])[..., : (height + 1) // 2, : (width + 1) // 2]
    chroma = F.interpolate(chroma, scale_factor=2, mode="bilinear")
    chroma = round_(chroma + upload(np.resize([NUDGE, -NUDGE], chroma.shape[3]), images))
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


def _quantize(planes: Tensor, steps: Tensor) -> Tensor:
    """Round the cosine coefficients of each 8 x 8 block. With the rounding passed through, this is the identity."""
    planes = _extend(planes, 8, 8)
    n, channels, height, width = planes.shape
    steps, dct = steps.tile(width // 8)[:, None], upload(DCT, planes)

    def transform_blocks(values: Tensor, basis: Tensor) -> Tensor:
        return basis @ (values.reshape(-1, 8) @ basis.T).view(n, -1, 8, width)

    # libjpeg first rounds to eighths. That makes exact halves of a step common, and it rounds those away from zero.
    eighths = transform_blocks(planes.detach(), dct * 8**0.5).round_()
    coefficients = eighths.mul_((1 + 1e-5) / 8 / steps).round_().mul_(steps)
    decoded = transform_blocks(coefficients, dct.T).add_(NUDGE).round_().clamp_(-128, 127)
    return straight_through(decoded.view(n, channels, height, width), planes)


TRANSFORMS = [Transform("jpeg", "jpeg", jpeg, {"quality": Integers(55, 95, limits=(1, 100))})]
