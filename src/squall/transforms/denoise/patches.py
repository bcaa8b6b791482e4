"""Non-local means (Buades, Coll and Morel, 2005), in the form that scikit-image calls fast.

The gradient passes through the weights and the noise estimate as well as through the averaged pixels.
"""

from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from squall.transforms import kernels
from squall.transforms.denoise.wavelets import noise_deviation
from squall.transforms.ops import by_case, pad_mirrored, upload, with_gradient

CUTOFF = 5.0  # Patches whose weight would be below exp(-CUTOFF) get none.
LEAST_BANDWIDTH = 1e-4  # A noiseless image stays as it is, instead of being divided by zero.
WINDOW_VALUES = 2**26  # The differences taken at once: enough to keep a GPU busy, in about a gigabyte all told.


def nl_means(images: Tensor, strength: Tensor, per_channel: Tensor, patch: Tensor, distance: Tensor) -> Tensor:
    """Average the pixels within `distance` by how alike their patches are, at `strength` times the estimated noise."""
    return by_case(_nl_means, per_channel, images, strength, patch, distance)


def _nl_means(per_channel: bool, images: Tensor, strength: Tensor, patch: Tensor, distance: Tensor) -> Tensor:
    sets = images.flatten(0, 1)[:, None] if per_channel else images
    factor, side, reach = (values.numpy().repeat(len(sets) // len(images)) for values in (strength, patch, distance))
    # scikit-image rounds the patch up to an odd side and divides by that area, but sums over one row and column fewer.
    side = np.maximum(side // 2, 1) * 2
    deviation = noise_deviation(images.flatten(0, 1)).view(len(sets), -1).mean(1)
    bandwidth = (upload(factor, images) * deviation).clamp(min=LEAST_BANDWIDTH)
    scale = 1 / (bandwidth.square() * upload(sets.shape[1] * (side + 1) ** 2, images))
    margin = int(reach.max() + side.max() // 2)
    average = _with_kernels if kernels.serve(images) else _with_tensors
    return average(pad_mirrored(sets, margin), scale, side, reach, margin).reshape(images.shape)


def _with_tensors(padded: Tensor, scale: Tensor, side: np.ndarray, reach: np.ndarray, margin: int) -> Tensor:
    """Some rows of the search window at a time, recomputed for the backward pass rather than kept."""
    far, half = int(reach.max()), int(side.max()) // 2
    tall, wide = padded.shape[2:]
    moves, places = np.arange(-far, far + 1), np.arange(-half, half + 1)
    searched = upload(np.maximum(abs(moves[:, None]), abs(moves)) <= reach[:, None, None], padded)
    box = upload((-side[:, None] < 2 * places) & (2 * places <= side[:, None]), padded)

    def some_rows(padded: Tensor, scale: Tensor, rows: slice) -> Tensor:
        own = padded[:, :, None, None, far : tall - far, far : wide - far]
        band = padded[:, :, rows.start : rows.stop - 1 + tall - 2 * far]
        others = band.unfold(2, tall - 2 * far, 1).unfold(3, wide - 2 * far, 1)
        squares = (own - others).square().sum(1)
        taps = box[:, None].expand(-1, squares.shape[1:3].numel(), -1).reshape(-1, 1, 1, len(places))
        sums = F.conv2d(F.conv2d(squares.flatten(0, 2)[None], taps, groups=len(taps)), taps.mT, groups=len(taps))
        exponent = sums[0].unflatten(0, squares.shape[:3]) * scale.view(-1, 1, 1, 1, 1)
        weights = (torch.exp(-exponent) * (exponent <= CUTOFF) * searched[:, rows, :, None, None])[:, None]
        return torch.cat([(weights * others[..., half:-half, half:-half]).sum((2, 3)), weights.sum((2, 3))], 1)

    together = max(WINDOW_VALUES // (padded.numel() * len(moves)), 1)
    groups = (slice(first, min(first + together, len(moves))) for first in range(0, len(moves), together))
    parts = (
        checkpoint(some_rows, padded, scale, rows, use_reentrant=False, preserve_rng_state=False) for rows in groups
    )
    sums = reduce(torch.add, parts)
    return sums[:, :-1] / sums[:, -1:]


def _with_kernels(padded: Tensor, scale: Tensor, side: np.ndarray, reach: np.ndarray, margin: int) -> Tensor:
    patches, lanes = kernels.load("patches"), kernels.load("memory").LANES
    spare = -padded.shape[3] % lanes if padded.shape[3] > 4 * lanes else 0
    plain = F.pad(padded.detach(), (0, spare)).contiguous()
    stride = plain.shape[3]
    first = margin * (stride + 1)
    problem = plain.flatten(2).numpy(), scale.detach().numpy(), side, reach, (stride, first, CUTOFF)

    sums = F.pad(plain, (0, 0, 0, 0, 0, 1), value=1).contiguous()  # A pixel's own weight is 1.
    patches.add_neighbours(sums.flatten(2).numpy(), *problem)
    inside = sums[..., margin:-margin, margin : -margin - spare]
    means, mass = inside[:, :-1] / inside[:, -1:], inside[:, -1:]

    def pull_back(grad: Tensor) -> tuple[Tensor, Tensor]:
        share = grad / mass
        sum_grads = torch.cat([share, -(share * means).sum(1, keepdim=True)], 1)
        sum_grads = F.pad(sum_grads, (margin, margin + spare, margin, margin)).contiguous()
        image_grads = torch.stack([sum_grads[:, :-1], torch.zeros_like(plain)], 1)
        scale_grads = torch.zeros_like(scale)
        patches.pull_back(image_grads.flatten(3).numpy(), scale_grads.numpy(), sum_grads.flatten(2).numpy(), *problem)
        return torch.add(*image_grads.unbind(1))[..., : stride - spare], scale_grads

    return with_gradient(means, pull_back, padded, scale)
