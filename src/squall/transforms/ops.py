"""Tensor operations that several transforms share. None reads a value back from the device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from squall.transforms import kernels

ROUNDING_TOLERANCE = 1e-5  # Differences this small are rounding errors, not features of an image.
WITHOUT_GRID_BACKWARD = ("mps",)


def upload(values: Tensor | np.ndarray, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Host values on the device of `like`, in its dtype unless another is given."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    # A tensor made in inference mode cannot take part in a later backward pass, but its copy can.
    tensor = tensor.to(dtype or like.dtype, copy=tensor.is_inference())
    return tensor if like.is_cpu else tensor.to(like.device, non_blocking=like.is_cuda)


def broadcast(values: Tensor, images: Tensor) -> Tensor:
    """A parameter of shape `(N,)` or `(N, 3)`, ready for arithmetic with `(N, C, H, W)` images on their device."""
    return upload(values.reshape(len(values), -1, 1, 1)[:, : images.shape[1]], images)


def per_plane(values: Tensor, images: Tensor) -> np.ndarray:
    """A parameter of shape `(N, 3, ...)` as a host array with a row for each of the `N * C` planes of `images`."""
    return values[:, : images.shape[1]].flatten(0, 1).contiguous().numpy()


def by_case(function: Callable[..., Tensor], cases: Tensor, images: Tensor, *params: Tensor) -> Tensor:
    """Call `function(case, images, *params)` once for each distinct value of `cases`, on the rows that have it."""
    labels = cases.numpy()
    distinct = sorted(set(labels.tolist()))
    if len(distinct) == 1:
        return function(distinct[0], images, *params)
    members = [np.flatnonzero(labels == case) for case in distinct]
    order = np.concatenate(members)
    parts = images.index_select(0, upload(order, images, torch.int64)).split([len(rows) for rows in members])
    results = [
        function(case, part, *(values[rows] for values in params))
        for case, part, rows in zip(distinct, parts, members, strict=True)
    ]
    return torch.cat(results).index_select(0, upload(order.argsort(), images, torch.int64))


def full_precision(images: Tensor) -> AbstractContextManager[object]:
    """Suspend autocast, whose 8 bits of precision would change what a transform does."""
    device = images.device.type
    active = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: tuple[Tensor, Callable[[Tensor], Any]], *inputs: Tensor) -> Tensor:
        value, ctx.pull_back = parts
        return value.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with full_precision(grad):
            grads = ctx.pull_back(grad)
        return (None, *grads) if isinstance(grads, tuple) else (None, grads)


def with_gradient(value: Tensor, pull_back: Callable[[Tensor], Any], *inputs: Tensor) -> Tensor:
    """`value`, computed outside autograd, as a function of `inputs`: `pull_back(grad)` gives their gradients."""
    return _WithGradient.apply((value, pull_back), *inputs) if needs_gradient(*inputs) else value


def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """`value`, with the gradient that `source` would have had."""
    return with_gradient(value, lambda grad: grad, source)


def with_slope(value: Tensor, slope: Tensor, source: Tensor) -> Tensor:
    """`value`, as an elementwise function of `source` with that slope."""
    return with_gradient(value, lambda grad: grad * slope, source)


def round_(fresh: Tensor) -> Tensor:
    """Round a tensor that nothing has used yet, in place and unseen by autograd: gradients pass straight through."""
    fresh.detach().round_()
    return fresh


def clip(values: Tensor) -> Tensor:
    """Clip to [0, 1]. A saturated pixel keeps its gradient even if rounding errors have pushed it just outside."""
    if not needs_gradient(values):
        return values.clamp(0, 1)
    tolerance = 32 * torch.finfo(values.dtype).eps
    if values.is_cpu:  # Looking is cheap here, and mostly spares keeping the values for the backward pass.
        low, high = map(float, values.detach().aminmax())
        if low > -tolerance and high < 1 + tolerance:
            return values if low >= 0 and high <= 1 else straight_through(values.detach().clamp(0, 1), values)
    clipped = F.hardtanh(values, -tolerance, 1 + tolerance)
    clipped.detach().clamp_(0, 1)
    return clipped


def mix_channels(matrix: Tensor | np.ndarray, images: Tensor) -> Tensor:
    """Multiply every pixel by a host matrix: `(rows, C)`, or `(N, rows, C)` for one an image."""
    matrices = upload(matrix, images).reshape(-1, *matrix.shape[-2:])
    shape = len(images), matrices.shape[1], *images.shape[2:]
    if not kernels.serve(images):
        return torch.bmm(matrices.expand(len(images), -1, -1), images.flatten(2)).view(shape)
    results, flat = images.new_empty(shape), images.detach().contiguous().flatten(2).numpy()
    kernels.load("mixing").mix(results.flatten(2).numpy(), matrices.contiguous().numpy(), flat)
    return with_gradient(results, lambda grad: mix_channels(matrices.mT, grad), images)


def mirrored(positions: np.ndarray, length: int | np.ndarray) -> np.ndarray:
    """Fold positions into `[0, length - 1]`, as if mirrors stood on the first and the last pixel."""
    last = length - 1
    return np.maximum(last - np.abs(positions % np.maximum(2 * last, 1) - last), 0)


def pad_mirrored(images: Tensor, margin: int) -> Tensor:
    """Reflect `margin` pixels onto each side, even if the images are smaller than that."""
    if margin < min(images.shape[2:]):
        return F.pad(images, (margin,) * 4, mode="reflect")
    for axis in (2, 3):
        length = images.shape[axis]
        sources = mirrored(np.arange(-margin, length + margin), length)
        images = images.index_select(axis, upload(sources, images, torch.int64))
    return images


def sample(images: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
    """Read the images bilinearly, mirrored beyond the edge, at pixel positions that broadcast to `(N, H, W)`."""
    if not kernels.serve(images):
        height, width = images.shape[2:]
        across, down = columns * (2 / max(width - 1, 1)) - 1, rows * (2 / max(height - 1, 1)) - 1
        grid = torch.stack(torch.broadcast_tensors(across, down), -1)
        return grid_sample(images, grid, padding_mode="reflection", align_corners=True)

    sampling, positions = kernels.load("sampling"), (columns.contiguous().numpy(), rows.contiguous().numpy())
    results = images.new_empty(images.shape)
    sampling.read(results.numpy(), images.detach().contiguous().flatten(2).numpy(), *positions)

    def pull_back(grad: Tensor) -> Tensor:
        totals = grad.new_zeros(grad.shape)
        sampling.scatter(totals.flatten(2).numpy(), grad.contiguous().numpy(), *positions)
        return totals

    return with_gradient(results, pull_back, images)


def grid_sample(images: Tensor, grid: Tensor, **options: Any) -> Tensor:
    """Torch's. Apple's GPUs have no backward pass for it, so there the CPU, which shares their memory, does it."""
    place = "cpu" if images.device.type in WITHOUT_GRID_BACKWARD and needs_gradient(images, grid) else images.device
    return F.grid_sample(images.to(place), grid.to(place), **options).to(images.device)


def elementwise(function: str, values: Tensor) -> Tensor:
    """`torch.<function>(values)`, without a gradient. On many CPUs, NumPy's log2, sin and cos are much the faster."""
    if kernels.serve(values):
        return torch.from_numpy(getattr(np, function)(values.numpy()))
    return getattr(torch, function)(values)


def sort_rows(values: Tensor) -> Tensor:
    """Each row in rising order, without a gradient."""
    if kernels.serve(values):  # NumPy sorts with vector instructions, and carries no indices along.
        return torch.from_numpy(np.sort(values.detach().numpy()))
    return values.detach().sort().values


def pick_ranks(values: Tensor, ordered: Tensor, ranks: Tensor) -> Tensor:
    """The `(R, K)` entries of `ordered = sort_rows(values)` at `ranks`. Equal values share the gradient."""
    picked, plain = ordered.gather(1, ranks), values.detach()

    def pull_back(grad: Tensor) -> Tensor:
        total = torch.zeros_like(plain)
        for value, share in zip(picked.split(1, 1), grad.split(1, 1), strict=True):
            hits = torch.eq(plain, value, out=torch.empty_like(plain))
            total.addcmul_(hits, share / hits.sum(1, keepdim=True))
        return total

    return with_gradient(picked, pull_back, values)
