"""Wavelet shrinkage, and the noise estimate that it shares with non-local means."""

from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from squall.transforms.color import YCBCR_FROM_RGB
from squall.transforms.images import chunk_length
from squall.transforms.ops import by_case, mix_channels, pick_ranks, sort_rows, upload, with_gradient

HAAR = np.kron([[1, 1], [1, -1]], [[1, 1], [1, -1]]) / 2  # From a 2 x 2 block to its mean and three details, and back.
DAUBECHIES_HIGH_PASS = (-0.12940952255126037, -0.2241438680420134, 0.8365163037378079, -0.48296291314453416)
NORMAL_QUARTILE = 0.6744897501960817


def wavelet(images: Tensor, ycbcr: Tensor, hard: Tensor, shifts: Tensor) -> Tensor:
    """BayesShrink (Chang, Yu and Vetterli, 2000) on Haar wavelets, averaged over circular shifts of 0 to `shifts`."""
    if images.shape[1] == 1 or not ycbcr.any():
        return by_case(_cycle_spin, shifts, images, hard)
    # Shrinkage commutes with a channel's offset and scale, so only the directions of the colour axes matter.
    basis = np.where(ycbcr.numpy()[:, None, None], YCBCR_FROM_RGB, np.eye(3))
    return mix_channels(np.linalg.inv(basis), by_case(_cycle_spin, shifts, mix_channels(basis, images), hard))


def _cycle_spin(shifts: int, images: Tensor, hard: Tensor) -> Tensor:
    moves = list(product(range(shifts + 1), repeat=2))
    levels = max(min(images.shape[2:]).bit_length() - 4, 1)
    together, results = max(chunk_length(images) // len(images), 1), []
    for group in (moves[first : first + together] for first in range(0, len(moves), together)):
        copies = [_roll(images, down, across) for down, across in group]
        planes = (torch.cat(copies, 1) if len(copies) > 1 else copies[0]).flatten(0, 1)
        hardness = upload(hard.repeat_interleave(len(planes) // len(images)), images)[:, None, None]
        shrunk = _shrink(planes, hardness, levels).unflatten(0, (len(images), len(group), -1)).unbind(1)
        results += [_roll(part, -down, -across) for (down, across), part in zip(group, shrunk, strict=True)]
    return sum(results[1:], results[0]) / len(moves)


def _roll(images: Tensor, down: int, across: int) -> Tensor:
    images = images.roll(down, 2) if down else images
    return images.roll(across, 3) if across else images


def _shrink(planes: Tensor, hard: Tensor, levels: int, variance: Tensor | None = None) -> Tensor:
    """Shrink the details of `(P, H, W)` planes on `levels` scales. The finest scale gives the noise's variance."""
    n, height, width = planes.shape
    if height % 2 or width % 2:
        planes = F.pad(planes, (0, width % 2, 0, height % 2), mode="replicate")
    rows, columns = planes.shape[1] // 2, planes.shape[2] // 2
    blocks = planes.reshape(n, rows, 2, columns, 2).permute(0, 2, 4, 1, 3).reshape(n, 4, rows * columns)
    coarse, details = mix_channels(HAAR, blocks).split([1, 3], 1)
    if variance is None:
        # The estimate skips exact zeros. Taken an axis at a time, diagonal details have them where PyWavelets does.
        left, right = (torch.sub(*(blocks * 0.5**0.5).view(n, 2, 2, -1).unbind(1)) * 0.5**0.5).unbind(1)
        variance = _deviation(left - right).square()[:, None, None]
    signal = _mean_square(details) - variance
    threshold = variance / signal.clamp(min=1e-16).sqrt()
    # Details above the threshold stay, moved towards zero by it unless the shrinkage is hard.
    kept = details.detach().abs().gt_(threshold.detach())
    details = torch.addcmul(details, details.detach().sign(), threshold * (hard - 1)) * kept
    if levels > 1:
        coarse = _shrink(coarse.view(n, rows, columns), hard, levels - 1, variance).reshape(coarse.shape)
    blocks = mix_channels(HAAR, torch.cat([coarse, details], 1)).view(n, 2, 2, rows, columns)
    lines = torch.view_as_real(torch.complex(*blocks.unbind(2)))  # The fastest way to interleave two tensors.
    return lines.transpose(1, 2).reshape(n, 2 * rows, 2 * columns)[:, :height, :width]


def _mean_square(values: Tensor) -> Tensor:
    """Along the last axis. The backward pass is one product, where autograd's would be four."""
    plain, slope = values.detach(), 2 / values.shape[-1]
    return with_gradient(plain.square().mean(-1, keepdim=True), lambda grad: plain * (grad * slope), values)


def noise_deviation(planes: Tensor) -> Tensor:
    """The standard deviation of the noise in each of `(P, H, W)` planes, from their finest Daubechies details."""
    for _ in range(2):
        length = planes.shape[1]
        places = np.arange(-2, length + 2 + length % 2) % (2 * length)  # The edge pixels are part of the mirror image.
        sources = np.minimum(places, 2 * length - 1 - places)
        taps = np.stack([sources[tap : len(sources) - 3 + tap : 2] for tap in range(4)])
        rows = planes.index_select(1, upload(taps.ravel(), planes, torch.int64)).unflatten(1, (4, -1))
        planes = mix_channels(np.array([DAUBECHIES_HIGH_PASS]), rows)[:, 0].mT.contiguous()
    return _deviation(planes.flatten(1))


def _deviation(details: Tensor) -> Tensor:
    """Donoho and Johnstone's estimate from the median size of each row's non-zero details; 0 if there are none."""
    sizes = details.abs()
    ordered, last = sort_rows(sizes), sizes.shape[1] - 1
    zeros = torch.searchsorted(ordered, ordered.new_zeros(len(ordered), 1), right=True)
    middle = torch.cat([zeros + last, zeros + last + 1], 1) // 2
    return pick_ranks(sizes, ordered, middle.clamp_(max=last)).mean(1) / NORMAL_QUARTILE
