"""Total-variation denoising by Chambolle's projection (2004), stopped as scikit-image stops it.

The gradient is that of the iterations that were run. Only every tenth state is kept for it; the rest are recomputed.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from squall.transforms import fused, kernels
from squall.transforms.ops import by_case, needs_gradient, upload, with_gradient

ITERATIONS = 200
SEGMENT = 10
STAGGER = 80  # Rows that are whole pages apart would compete for the same places in the cache.
TOLERANCE = 2e-4  # An image is done when a step changes its energy by this share of the first.


def chambolle(images: Tensor, weight: Tensor, per_channel: Tensor) -> Tensor:
    """Denoise each channel alone, or the image as a volume whose third axis is the channel."""
    return by_case(_chambolle, per_channel, images, weight)


def _chambolle(per_channel: bool, images: Tensor, weight: Tensor) -> Tensor:
    volumes = images.flatten(0, 1)[:, None] if per_channel else images
    weights = weight.numpy().astype(float).repeat(len(volumes) // len(images))
    form = _with_kernels if kernels.serve(images) else _fused if fused.serve(images, _example) else _with_tensors
    return form(volumes, weights).reshape(images.shape)


def _example(images: Tensor) -> Tensor:
    return chambolle(images, torch.tensor([0.1, 0.2]), torch.tensor([True, False]))


def _fused(volumes: Tensor, weights: np.ndarray) -> Tensor:
    settings = upload(weights, volumes), ITERATIONS, SEGMENT, TOLERANCE, needs_gradient(volumes)
    return with_gradient(*fused.load("variation").denoise(volumes.detach().contiguous(), *settings), volumes)


def _with_tensors(volumes: Tensor, weights: np.ndarray) -> Tensor:
    """Every iteration is run, since asking whether all volumes are done would wait for the device."""
    axes = (3, 2, 1) if volumes.shape[1] > 1 else (3, 2)
    step, weight = 0.5 / len(axes), upload(weights, volumes).view(-1, 1, 1, 1)

    def divergence(dual: Tensor) -> Tensor:  # The field is zero at the far edge, so rolling it brings zeros in.
        return torch.stack([part.roll(1, axis) - part for part, axis in zip(dual, axes, strict=True)]).sum(0)

    def slopes_and_norm(estimate: Tensor) -> tuple[Tensor, Tensor]:
        slopes = torch.stack([estimate.diff(dim=axis, append=estimate.narrow(axis, -1, 1)) for axis in axes])
        return slopes, F.threshold(slopes.square().sum(0), 1e-24, 1e-24).sqrt()

    def segment(volumes: Tensor, dual: Tensor, latest: Tensor, running: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        for _ in range(SEGMENT):
            change = divergence(dual)
            slopes, norm = slopes_and_norm(volumes + change)
            energy = (change.detach().square() + weight * norm.detach()).sum((1, 2, 3), keepdim=True)
            running, latest = running & ((latest - energy).abs() > enough), energy
            dual = torch.where(running, (dual - step * slopes) / (1 + step / weight * norm), dual)
        return dual, latest, running

    enough = TOLERANCE * weight * slopes_and_norm(volumes.detach())[1].sum((1, 2, 3), keepdim=True)
    state = volumes.new_zeros(len(axes), *volumes.shape), torch.full_like(weight, torch.inf), weight > 0
    for _ in range(ITERATIONS // SEGMENT):
        state = checkpoint(segment, volumes, *state, use_reentrant=False, preserve_rng_state=False)
    return volumes + divergence(state[0])


def _with_kernels(volumes: Tensor, weights: np.ndarray) -> Tensor:
    variation = kernels.load("variation")
    n, depth, height, width = volumes.shape
    flat = volumes.detach().flatten(1).numpy()
    length, axes = flat.shape[1], 3 if depth > 1 else 2
    strides = (1, width, height * width)[:axes]
    padded = length + max(strides) + STAGGER
    inner = np.full((depth, height, width), 0b111, np.uint8)
    inner[:, :, -1] ^= 0b001
    inner[:, -1] ^= 0b010
    inner[-1] ^= 0b100
    problem = inner.ravel(), strides, weights

    duals, estimates = np.zeros((n, axes, padded), flat.dtype), np.zeros((n, padded), flat.dtype)
    energies, stops, checkpoints = np.zeros((n, 2)), np.full(n, ITERATIONS), {}
    for first in range(0, ITERATIONS + 1, SEGMENT):
        if first > stops.max():
            break
        if needs_gradient(volumes):
            checkpoints[first] = duals.copy()
        variation.advance(flat, duals, estimates, energies, stops, *problem, first, SEGMENT, TOLERANCE)

    def pull_back(grad: Tensor) -> Tensor:
        totals = grad.flatten(1).numpy().copy()
        carried = np.pad(totals, ((0, 0), (0, padded - length))), np.zeros_like(duals)
        history = np.zeros((SEGMENT, axes + 1, padded), flat.dtype)
        for first, saved in reversed(checkpoints.items()):
            variation.pull_back(totals, flat, saved, history, stops, *problem, *carried, first)
        return torch.from_numpy(totals).view(grad.shape)

    return with_gradient(torch.from_numpy(estimates)[:, :length].view(volumes.shape), pull_back, volumes)
