"""Normalisation as a layer, so that a classifier takes images in [0, 1]."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from squall.core.errors import InputError


class Normalize(nn.Module):
    """`(images - mean) / std` for `(N, C, H, W)` images. Each is one number, or one for each channel."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: float | Sequence[float] | Tensor, std: float | Sequence[float] | Tensor) -> None:
        super().__init__()
        means, stds = _per_channel("mean", mean), _per_channel("std", std)
        if len(means) != len(stds) and 1 not in (len(means), len(stds)):
            raise InputError(f"mean has {len(means)} numbers and std has {len(stds)}; give one for each channel")
        if not (stds > 0).all():
            raise InputError(f"std={std!r} must be above 0")
        if means.max() > 1:
            raise InputError(f"mean={mean!r} is outside the pixel range [0, 1]; divide mean and std by 255")
        means, stds = torch.broadcast_tensors(means, stds)
        self.register_buffer("mean", means.clone())
        self.register_buffer("std", stds.clone())

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def extra_repr(self) -> str:
        mean, std = ([round(value, 4) for value in values.flatten().tolist()] for values in (self.mean, self.std))
        return f"mean={mean}, std={std}"


def _per_channel(name: str, given: float | Sequence[float] | Tensor) -> Tensor:
    try:
        values = torch.as_tensor(given, dtype=torch.float32).detach().reshape(-1, 1, 1)
    except (TypeError, ValueError, RuntimeError):
        values = torch.empty(0)
    if not len(values) or not values.isfinite().all():
        raise InputError(f"{name}={given!r} must be a finite number, or one for each channel")
    return values
