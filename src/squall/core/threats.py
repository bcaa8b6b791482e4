"""What an attacker may do to an image. A threat gives the attack loop its start, direction and projection."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeVar, cast

import torch
from torch import Tensor

from squall.core.validation import one_of

Amount = TypeVar("Amount", bound=float | Tensor)


def per_image(value: Amount) -> Amount:
    """A number, or an `(N,)` tensor shaped to multiply `(N, C, H, W)` images."""
    return cast(Amount, value.view(-1, 1, 1, 1)) if isinstance(value, Tensor) else value


def lengths(vectors: Tensor) -> Tensor:
    """The L2 norm of each image, `(N,)`."""
    return torch.linalg.vector_norm(vectors.flatten(1), dim=1)


def unit(vectors: Tensor) -> Tensor:
    """Each image scaled to L2 norm 1. Zero stays zero, and the squares of tiny gradients do not underflow."""
    tiny = torch.finfo(vectors.dtype).tiny
    vectors = vectors / vectors.abs().amax((1, 2, 3), keepdim=True).clamp_min(tiny)
    return vectors / per_image(lengths(vectors).clamp_min(tiny))


def cosines(first: Tensor, second: Tensor) -> Tensor:
    """The cosine between each pair of images, `(N,)`; 0 where either is zero."""
    return (unit(first) * unit(second)).sum((1, 2, 3))


@dataclass(frozen=True)
class Threat(ABC):
    """A ball of radius `eps` around each image, within [0, 1]. A tensor `(N,)` gives each image its own radius."""

    eps: float | Tensor
    norm: ClassVar[str]

    def __post_init__(self) -> None:
        if not isinstance(self.eps, Tensor) and (isinstance(self.eps, str) or not 0 <= self.eps < math.inf):
            raise ValueError(f"eps={self.eps!r} must be a finite number, at least 0, such as 8 / 255")

    @property
    def radius(self) -> float | Tensor:
        """`eps`, shaped to multiply images."""
        return per_image(self.eps)

    def take(self, rows: Tensor) -> Self:
        """The threat to these images of a batch."""
        return replace(self, eps=self.eps[rows]) if isinstance(self.eps, Tensor) else self

    @abstractmethod
    def distance(self, offsets: Tensor) -> Tensor:
        """The size of each perturbation, `(N,)`."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """The step of size 1 that gains most along `gradient`."""

    @abstractmethod
    def start(self, origin: Tensor) -> Tensor:
        """A random allowed point."""

    @abstractmethod
    def project(self, point: Tensor, origin: Tensor) -> Tensor:
        """The nearest allowed point."""


class Linf(Threat):
    """No pixel moves by more than `eps`."""

    norm = "linf"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.eps, Tensor) and self.eps > 1:
            raise ValueError(f"eps={self.eps:g} exceeds the [0, 1] pixel range; did you mean {self.eps:g}/255?")

    def __str__(self) -> str:
        levels = float(self.eps) * 255
        return f"L∞ {levels:.0f}/255" if math.isclose(levels, round(levels), rel_tol=1e-6) else f"L∞ {self.eps:g}"

    def distance(self, offsets: Tensor) -> Tensor:
        return offsets.abs().amax((1, 2, 3))

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def start(self, origin: Tensor) -> Tensor:
        return (origin + self.radius * (2 * torch.rand_like(origin) - 1)).clamp_(0, 1)

    def project(self, point: Tensor, origin: Tensor) -> Tensor:
        return point.clamp(origin - self.radius, origin + self.radius).clamp_(0, 1)


class L2(Threat):
    """The image moves by at most `eps` in Euclidean distance."""

    norm = "l2"
    NEWTON_STEPS: ClassVar[int] = 4

    def __str__(self) -> str:
        return f"L2 {self.eps:g}"

    def distance(self, offsets: Tensor) -> Tensor:
        return lengths(offsets)

    def direction(self, gradient: Tensor) -> Tensor:
        return unit(gradient)

    def start(self, origin: Tensor) -> Tensor:
        share = torch.rand_like(origin[:, :1, :1, :1])
        return (origin + self.radius * share * unit(torch.randn_like(origin))).clamp_(0, 1)

    def project(self, point: Tensor, origin: Tensor) -> Tensor:
        # Scaling to the ball and then clipping would waste the budget spent on clipped pixels. The nearest point is
        # the clipped offset at the largest scale that fits. Its squared norm is concave and piecewise linear in the
        # squared scale, so Newton's method from below never leaves the ball.
        offset = point - origin
        squares, room = offset.square(), torch.where(offset > 0, 1 - origin, origin).square()
        scale = torch.zeros_like(offset[..., :1, :1, :1])
        for _ in range(self.NEWTON_STEPS):
            spent = torch.minimum(scale * squares, room).sum((-3, -2, -1), keepdim=True)
            slope = (squares * (scale * squares < room)).sum((-3, -2, -1), keepdim=True)
            scale = (scale + (self.radius**2 - spent).clamp_min(0) / slope.clamp_min(1e-30)).clamp_max(1)
        return (origin + scale.sqrt() * offset).clamp_(0, 1)


THREATS: dict[str, type[Linf | L2]] = {"linf": Linf, "l2": L2}


def named(norm: str, eps: float) -> Threat:
    one_of(THREATS, norm=norm)
    return THREATS[norm](eps)


def check_threat(threat: object) -> None:
    if not isinstance(threat, Threat):
        raise ValueError(f"threat={threat!r} must be a threat, such as squall.Linf(8 / 255) or squall.L2(0.5)")
