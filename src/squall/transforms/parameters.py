"""The distributions that a transform's parameters are drawn from.

Every draw is a CPU tensor with one row an image. It comes from the barrage's secret generator, or else from torch's.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from squall.core.errors import InputError
from squall.runtime.entropy import current_generator

Size = tuple[int, int]
Bound = float | Sequence[float]

PAPER_SIDE = 224


def random(*shape: int) -> np.ndarray:
    """Uniform numbers in [0, 1) for a parameter; as an array, where small sums cost less than on tensors."""
    return torch.rand(shape, dtype=torch.float64, device="cpu", generator=current_generator()).numpy()


class Parameter(ABC):
    """One random choice of a transform."""

    dtype: ClassVar[torch.dtype] = torch.float32
    shape: tuple[int, ...] = ()
    limits: tuple[float, float] = (-inf, inf)  # The values that the transform can work with, drawn or not.

    @abstractmethod
    def draw(self, n: int, size: Size) -> Tensor:
        """Values for `n` images of `size` (height, width)."""

    def row_shape(self, size: Size) -> tuple[int, ...]:
        """The shape of one image's value."""
        return self.shape

    def features(self, values: Tensor, size: Size) -> Tensor:
        """The values as `(N, features)` floats, in [0, 1] over the drawn range: what a surrogate network is told."""
        return values.reshape(len(values), -1).float()


@dataclass(frozen=True)
class Uniform(Parameter):
    """Real numbers between `low` and `high`, which may be given for each entry of the last axis.

    With `tied`, a coin decides whether all of an image's entries take one value. Draws below `floor` are raised to it.
    """

    low: Bound
    high: Bound
    shape: tuple[int, ...] = ()
    tied: bool = False
    floor: float = -inf
    limits: tuple[float, float] = (-inf, inf)

    def __post_init__(self) -> None:
        low, high = np.asarray(self.low, dtype=float), np.asarray(self.high, dtype=float)
        given = f"low={self.low}, high={self.high}"
        if not {low.shape, high.shape} <= {(), self.shape[-1:]}:
            raise InputError(f"{given} do not fit a parameter of shape {self.shape}; give one number for each end")
        if not (np.isfinite(high - low) & (self.limits[0] <= low) & (low <= high) & (high <= self.limits[1])).all():
            raise InputError(f"{given} is not a usable range; give finite ends in rising order within {self.limits}")

    def ends(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value for an image of `size`."""
        return np.asarray(self.low), np.asarray(self.high)

    def draw(self, n: int, size: Size) -> Tensor:
        low, high = self.ends(size)
        shares = random(n, *self.shape)
        if self.tied:
            rows = shares.reshape(n, int(np.prod(self.shape)))
            np.copyto(rows, rows[:, :1], where=random(n, 1) < 0.5)
        if self.dtype.is_floating_point:
            values = low + shares * (high - low)
        else:
            values = np.ceil(low) + np.floor(shares * (np.floor(high) - np.ceil(low) + 1))
        return torch.from_numpy(np.maximum(values, self.floor)).to(self.dtype)

    def features(self, values: Tensor, size: Size) -> Tensor:
        low, high = self.ends(size)
        shares = (values.numpy() - low) / np.where(high > low, high - low, 1)
        return super().features(torch.from_numpy(shares.clip(0, 1)), size)


@dataclass(frozen=True)
class Integers(Uniform):
    """Whole numbers from `low` to `high`, both included."""

    dtype = torch.int64


@dataclass(frozen=True)
class Length(Uniform):
    """A length, stated for 224-pixel images and scaled to others. Neither end shrinks below its entry in `least`.

    `along` names the side that each entry of the last axis follows: "h" for height, "w" for width, "s" for the shorter.
    """

    along: str = "s"
    least: tuple[float, float] = (1, 1)
    limits: tuple[float, float] = (0, inf)

    def ends(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        sides = {"h": size[0], "w": size[1], "s": min(size)}
        scale = np.array([sides[side] for side in self.along]) / PAPER_SIDE
        low, high = (
            np.maximum(end * scale, np.minimum(end, least))
            for end, least in zip(super().ends(size), self.least, strict=True)
        )
        return low, high


@dataclass(frozen=True)
class Pixels(Length):
    """A `Length` in whole pixels."""

    dtype = torch.int64

    def ends(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        low, high = super().ends(size)
        return low.round(), high.round()


@dataclass(frozen=True)
class Coin(Parameter):
    """True or false, with equal chances."""

    dtype = torch.bool

    def draw(self, n: int, size: Size) -> Tensor:
        return torch.from_numpy(random(n) < 0.5)


@dataclass(frozen=True)
class Weights(Parameter):
    """Positive weights that sum to 1: uniform numbers divided by their sum."""

    shape: tuple[int, ...] = (3,)

    def draw(self, n: int, size: Size) -> Tensor:
        weights = 1 - random(n, *self.shape)
        return torch.from_numpy(weights / weights.sum(-1, keepdims=True)).to(self.dtype)


@dataclass(frozen=True)
class Field(Uniform):
    """A real number for every pixel, `(N, H, W)`. Surrogate networks are not told of it."""

    def row_shape(self, size: Size) -> tuple[int, ...]:
        return size

    def draw(self, n: int, size: Size) -> Tensor:
        low, high = self.ends(size)
        # NumPy fills large arrays several times as fast as torch does; its seed comes from torch's generator.
        count, source = (
            n * size[0] * size[1],
            np.random.SFC64(int(torch.randint(2**62, (), device="cpu", generator=current_generator()))),
        )
        bits = torch.from_numpy(source.random_raw((count + 1) // 2).view(np.int32)[:count].reshape(n, *size))
        return bits.to(self.dtype).mul_(float(high - low) / 2**32).add_(float(high + low) / 2)

    def features(self, values: Tensor, size: Size) -> Tensor:
        return values.new_empty(len(values), 0, dtype=torch.float32)


@dataclass(frozen=True)
class Seed(Parameter):
    """The seed of an image's pixel noise. It is drawn afresh if the caller leaves it out."""

    dtype = torch.int64

    def draw(self, n: int, size: Size) -> Tensor:
        return torch.randint(2**62, (n,), device="cpu", generator=current_generator())

    def features(self, values: Tensor, size: Size) -> Tensor:
        return values.new_empty(len(values), 0, dtype=torch.float32)
