"""Rank filters on 8-bit levels, over the part of a disc around each pixel that lies inside the image.

All three average the disc's levels within a window: every level, those near the pixel's own, or the median alone.
The backward pass holds the window's members fixed and shares the gradient among them.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from squall.transforms import fused, kernels
from squall.transforms.ops import per_plane, upload, with_gradient

OUTSIDE = 1024  # The level of the padding, above every window.


def median(images: Tensor, radius: Tensor) -> Tensor:
    """The median of each disc; the upper one if the count is even."""
    discs = _Discs(images, radius)
    low, width = discs.medians(), np.ones_like(discs.radius)

    def pull_back(grad: Tensor) -> Tensor:
        return discs.spread(grad / discs.window_sums(low, width)[0], low, width)

    return with_gradient(discs.crop(low).to(images.dtype).div_(255), pull_back, images)


def mean(images: Tensor, radius: Tensor) -> Tensor:
    """The mean of each disc, rounded down to a level."""
    discs = _Discs(images, radius)
    return _window_mean(images, discs, torch.zeros_like(discs.levels), np.full_like(discs.radius, 256))


def bilateral(images: Tensor, radius: Tensor, s0: Tensor, s1: Tensor) -> Tensor:
    """The mean of the disc's levels that are less than `s0` above the pixel's own and less than `s1` below it."""
    discs = _Discs(images, radius)
    above, below = per_plane(s0, images), per_plane(s1, images)
    low = discs.levels - upload(below - 1, discs.levels)[:, None, None]
    return _window_mean(images, discs, low, above + below - 1)


def _window_mean(images: Tensor, discs: "_Discs", low: Tensor, width: np.ndarray) -> Tensor:
    count, total = discs.window_sums(low, width)
    levels = total.div_(count).floor_().add_(discs.crop(low))
    return with_gradient(levels.div_(255), lambda grad: discs.spread(grad / count, low, width), images)


def _example(images: Tensor) -> Tensor:
    radius = torch.tensor([[1, 2, 3], [4, 2, 2]])
    return median(images, radius) + bilateral(images, radius, 30 * radius, 20 * radius)


class _Discs:
    """The levels of a batch as padded `(P, H, W)` planes, each with its own radius.

    A window is `[low, low + width)`, with `low` padded like the levels and one `width` a plane.
    """

    def __init__(self, images: Tensor, radius: Tensor) -> None:
        self.shape, self.dtype = images.shape, images.dtype
        self.radius = per_plane(radius, images)
        self.margin = int(self.radius.max())
        self.levels = self.pad((images.detach() * 255).round_().to(torch.int16), OUTSIDE)
        self.fused = not kernels.serve(images) and fused.serve(images, _example)

    def pad(self, images: Tensor, value: int) -> Tensor:
        return F.pad(images.flatten(0, 1), (self.margin,) * 4, value=value).contiguous()

    def crop(self, planes: Tensor) -> Tensor:
        height, width = self.shape[2:]
        return planes[:, self.margin : self.margin + height, self.margin : self.margin + width].view(self.shape)

    def medians(self) -> Tensor:
        """Each disc's median, padded, found bit by bit: the greatest level with at most half the disc below it."""
        if kernels.serve(self.levels):
            return self._planes(kernels.load("discs").medians(_flat(self.levels), *self._layout()))
        if self.fused:
            self._launch("medians", found := torch.zeros_like(self.levels))
            return found

        def count_below(level: Tensor) -> Tensor:
            counts = [
                ((near < level[..., None]) & inside).sum(-1, dtype=torch.int16)
                for near, inside in self._rows(self.levels)
            ]
            return torch.stack(counts).sum(0)

        found = torch.zeros_like(self.crop(self.levels))
        half = count_below(found + 256) // 2
        for bit in reversed(range(8)):
            found = torch.where(count_below(found + 2**bit) <= half, found + 2**bit, found)
        return self.pad(found, 0)

    def window_sums(self, low: Tensor, width: np.ndarray) -> tuple[Tensor, Tensor]:
        """How many of each disc's levels are in its window, and by how much they exceed `low` in all."""
        if kernels.serve(low):
            sums = kernels.load("discs").window_sums(_flat(self.levels), _flat(low), width, *self._layout())
            count, total = (self.crop(self._planes(part)).to(self.dtype) for part in sums)
            return count, total
        if self.fused:
            count, total = low.new_zeros((2, *low.shape), dtype=self.dtype)
            self._launch("window_sums", low, upload(width, low), count, total)
            return self.crop(count), self.crop(total)
        count, total = low.new_zeros((2, *self.shape), dtype=self.dtype)
        for near, inside in self._rows(self.levels):
            rise = near - self.crop(low)[..., None]
            member = self._in_window(rise, width) & inside
            count += member.sum(-1, dtype=torch.int16)
            total += (rise * member).sum(-1, dtype=torch.int32)
        return count, total

    def spread(self, shares: Tensor, low: Tensor, width: np.ndarray) -> Tensor:
        """For each pixel, the sum of the `shares` of the pixels whose window it fell in."""
        padded = self.pad(shares, 0)
        if kernels.serve(low):
            arrays = _flat(padded), _flat(self.levels), _flat(low)
            return self.crop(self._planes(kernels.load("discs").spread(*arrays, width, *self._layout())))
        if self.fused:
            self._launch("spread", low, upload(width, low), padded, total := torch.zeros_like(padded))
            return self.crop(total)
        total = torch.zeros_like(shares)
        for (floors, inside), (parts, _) in zip(self._rows(low), self._rows(padded), strict=True):
            total += (parts * (self._in_window(self.crop(self.levels)[..., None] - floors, width) & inside)).sum(-1)
        return total

    def _rows(self, planes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each row of the largest disc, the `(N, C, H, W, K)` values under it, and which a plane's disc covers."""
        places = np.arange(-self.margin, self.margin + 1)
        inside = upload(places[:, None] ** 2 + places**2 <= self.radius[:, None, None] ** 2, planes, torch.bool)
        windows = planes.unflatten(0, self.shape[:2]).unfold(3, len(places), 1)
        for row in range(len(places)):
            yield windows[:, :, row : row + self.shape[2]], inside[:, row].view(*self.shape[:2], 1, 1, -1)

    def _in_window(self, rise: Tensor, width: np.ndarray) -> Tensor:
        return (rise >= 0) & (rise < upload(width, rise).view(*self.shape[:2], 1, 1, 1))

    def _launch(self, kernel: str, *arguments: Tensor) -> None:
        discs, radii = fused.load("discs"), upload(self.radius, self.levels, torch.int32)
        discs.run(getattr(discs, kernel), self.margin, radii, self.levels, *arguments)

    def _layout(self) -> tuple[np.ndarray, int, int]:
        return self.radius, self.levels.shape[2], self.margin

    def _planes(self, flat: np.ndarray) -> Tensor:
        return torch.from_numpy(flat).view(self.levels.shape)


def _flat(planes: Tensor) -> np.ndarray:
    return planes.flatten(1).numpy()
