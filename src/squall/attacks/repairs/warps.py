"""For a model whose opaque steps move pixels: flips, shifts, rotations, crops, or a shuffle under a secret key.

Under the draw that the real call will meet, the model is first shown images whose brightness is a pixel's coordinate.
What reaches its first layer then says where each pixel came from, and `grid_sample` has the gradient of that warp.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from squall.attacks.repairs.base import Repair
from squall.attacks.repairs.first_layer import first_layer_inputs, with_front_skipped
from squall.attacks.repairs.fits import imitation, scaled
from squall.runtime.calling import Model
from squall.runtime.seeding import fingerprint, preserved
from squall.transforms.ops import grid_sample

# Coordinates span these brightnesses, so that black or white padding reads as lying outside the image.
DARK, LIGHT = 0.1, 0.9
# A measured warp that leaves less than this share of the variance unexplained needs no affine fit.
GOOD_FIT = 0.005
# Rounds of the affine fit, first to the coordinates and then to the images. Each about halves a sub-pixel error.
ROUNDS = 4
# A measured coordinate this far from the affine fit, a quarter of the image, is no error of measurement.
OFF_PLANE = 0.5


@dataclass(frozen=True)
class Levels:
    """What a first layer is given for a flat dark and a flat light image."""

    dark: Tensor
    light: Tensor

    def coordinates(self, value: Tensor) -> Tensor:
        """From brightness to the range -1 to 1 of `grid_sample`."""
        return (2 * (value - self.dark) / (self.light - self.dark) - 1).nan_to_num(2.0, 2.0, -2.0)

    def typical(self) -> "Levels":
        """Each channel's median, which holds under any draw."""
        medians = (part.transpose(0, 1).flatten(1).median(1).values for part in (self.dark, self.light))
        return Levels(*(median.view(1, -1, 1, 1) for median in medians))


@dataclass(frozen=True)
class Warp:
    """`grid` has the column, row and channel that each value of a first layer's input came from, `(N, C, H, W, 3)`."""

    levels: Levels
    grid: Tensor

    def move(self, images: Tensor, value: Tensor) -> Tensor:
        """`images`, warped and scaled to resemble `value`."""
        images = images.expand(len(value), -1, -1, -1)
        measured = self.sample(images, self.grid)
        if (error := scaled(value, measured)[0]) < GOOD_FIT:
            return measured
        # Noise, rounding or a change of tone has blurred the coordinates. Six numbers an image average that out.
        brightness = DARK + (LIGHT - DARK) * (self.levels.typical().coordinates(value.detach()) + 1) / 2
        plane = affine_fit(self.grid[..., :2].mean(1), images.detach(), brightness)[:, None]
        # Padding and pixels that wrap around do not follow the plane.
        measured_grid = self.grid[..., :2]
        follows = inside(plane) & ((plane - measured_grid).norm(dim=-1, keepdim=True) < OFF_PLANE)
        grid = torch.cat([plane.where(follows, measured_grid), own_channels(value)], -1)
        fitted = self.sample(images, grid)
        return fitted if scaled(value, fitted)[0] < error else measured

    def sample(self, images: Tensor, grid: Tensor) -> Tensor:
        moved = grid_sample(images[:, None], grid, align_corners=False)[:, 0]
        return self.levels.dark + (self.levels.light - self.levels.dark) * (moved - DARK) / (LIGHT - DARK)


class Warped:
    """The model, with the gradient of the measured warp in place of all that lies in front of its network."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.levels: list[Levels] = []  # for each first layer, if the model is random
        self.fixed: dict[torch.Size, list[Warp]] = {}  # by the shape of the batch, if it is not

    def __call__(self, images: Tensor) -> Tensor:
        warps = self.fixed.get(images.shape) or self.measure(images.detach())
        # A first layer that takes another number of images than the batch has is not joined.
        joined = iter([warp for warp in warps if len(images) in (1, len(warp.grid))])
        return with_front_skipped(self.model, images, lambda value: imitation(value, next(joined).move(images, value)))

    def measure(self, images: Tensor) -> list[Warp]:
        if self.levels:
            columns, rows = (self.show(ramp(images, axis), len(self.levels)) for axis in (3, 2))
            return [
                Warp(levels, torch.stack([levels.coordinates(x), levels.coordinates(y), own_channels(x)[..., 0]], -1))
                for levels, x, y in zip(self.levels, columns, rows, strict=True)
            ]
        with preserved():
            before = fingerprint()
            dark = first_layer_inputs(self.model, torch.full_like(images, DARK))
            random = fingerprint() != before
        if not dark:
            raise ValueError("the model has no first layer to measure a warp at")
        levels = list(map(Levels, dark, self.show(torch.full_like(images, LIGHT), len(dark))))
        if random:
            self.levels = [each.typical() for each in levels]
            return self.measure(images)
        shown = zip(*(self.show(ramp(images, axis), len(dark)) for axis in (3, 2, 1)), strict=True)
        grids = (torch.stack(list(map(each.coordinates, ramps)), -1) for each, ramps in zip(levels, shown, strict=True))
        self.fixed = {images.shape: list(map(Warp, levels, grids))}
        return self.fixed[images.shape]

    def show(self, pattern: Tensor, layers: int) -> list[Tensor]:
        """The first layers' inputs under the draw that the next call will meet too."""
        with preserved():
            return first_layer_inputs(self.model, pattern, layers)


def centres(like: Tensor, axis: int) -> Tensor:
    """The coordinate, from -1 to 1, of each value along this axis."""
    length = like.shape[axis]
    steps = (2 * torch.arange(length, device=like.device, dtype=like.dtype) + 1) / length - 1
    return steps.view(-1, *[1] * (like.ndim - 1 - axis)).expand_as(like)


def ramp(images: Tensor, axis: int) -> Tensor:
    return DARK + (LIGHT - DARK) * (centres(images, axis) + 1) / 2


def own_channels(value: Tensor) -> Tensor:
    return centres(value, 1)[..., None]


def inside(grid: Tensor) -> Tensor:
    return (grid.abs() <= 1).all(-1, keepdim=True)


def affine_fit(grid: Tensor, images: Tensor, warped: Tensor) -> Tensor:
    """The affine grid `(N, H, W, 2)` near `grid` that best takes `images` to `warped` (Lucas and Kanade's method)."""
    plane, (height, width) = warped[0, 0], images.shape[2:]
    basis = torch.stack([centres(plane, 1), centres(plane, 0), torch.ones_like(plane)], -1).view(1, -1, 3)
    measured = grid.flatten(1, 2)
    weights = inside(measured).to(grid.dtype)
    for _ in range(ROUNDS):
        matrix = least_squares(basis * weights, measured * weights)
        weights = inside(measured) * robust_weights((basis @ matrix - measured).norm(dim=2, keepdim=True))

    grey, wanted = images.mean(1, keepdim=True), warped.mean(1).flatten(1)[..., None]
    down, across = torch.gradient(grey, dim=(2, 3))
    layers = torch.cat([grey, across * width / 2, down * height / 2], 1)
    for _ in range(ROUNDS):
        points = basis @ matrix
        sampled = F.grid_sample(layers, points[:, None], padding_mode="border", align_corners=False)[:, :, 0].mT
        # The last two columns take up a change of contrast and brightness.
        slopes = torch.cat(
            [sampled[..., 1:2] * basis, sampled[..., 2:] * basis, sampled[..., :1], points[..., :1] ** 0], 2
        )
        error = wanted - sampled[..., :1]
        weights = inside(points) * inside(measured) * robust_weights(error - error.median(1, keepdim=True).values)
        step = least_squares(slopes * weights, error * weights)
        matrix = matrix + step[:, :6, 0].view(-1, 2, 3).mT
    return (basis @ matrix).view(grid.shape)


def robust_weights(errors: Tensor) -> Tensor:
    """Cauchy's weights for errors `(N, pixels, 1)`, at three times their median size."""
    return (1 + (errors / (3 * errors.abs().median(1, keepdim=True).values + 1e-6)).square()).rsqrt()


def least_squares(features: Tensor, values: Tensor) -> Tensor:
    gram = features.mT @ features
    gram.diagonal(dim1=1, dim2=2).add_(1e-3)
    return torch.linalg.solve(gram, features.mT @ values)


WARP = Repair(
    "warp",
    "measured where the steps in front of its network move each pixel, and followed that",
    Warped,
    helpers=("bridge", "reattach", "straight-through"),
)
