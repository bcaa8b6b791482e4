"""What an attacker may do to an image. A threat gives the attack loop its start, direction and projection."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor

from squall.core.errors import InputError
from squall.core.validation import one_of

# The relative error of a distance that is summed in float32.
ROUNDING = 1e-5
# The size of each of Square's proposals, in radii. The projection takes it from the rest of the image.
SQUARE_STEP = 0.25


def per_image[Amount: float | Tensor](value: Amount) -> Amount:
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
    """A ball of radius `eps` around each image, within [0, 1]. A tensor `(N,)` gives each image its own radius.

    A subclass gives `distance`, `direction` and `project`. The other methods have defaults that follow from those.
    """

    eps: float | Tensor
    # The name in stored results. A subclass that gives none is stored under its class's name, never its parent's.
    norm: ClassVar[str]
    # Plots show the radius times this scale, under this title.
    axis: ClassVar[tuple[float, str]] = (1, "Radius")

    def __init_subclass__(cls) -> None:
        cls.norm = vars(cls).get("norm", cls.__name__)

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.eps:g}"

    def __post_init__(self) -> None:
        if not isinstance(self.eps, Tensor) and (isinstance(self.eps, str) or not 0 <= self.eps < math.inf):
            raise InputError(f"eps={self.eps!r} must be a finite number, at least 0, such as 8 / 255")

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
    def project(self, point: Tensor, origin: Tensor) -> Tensor:
        """The nearest allowed point, which also lies in [0, 1]."""

    def start(self, origin: Tensor) -> Tensor:
        """A random allowed point."""
        share = torch.rand_like(origin[:, :1, :1, :1])
        return self.project(origin + self.radius * share * self.direction(torch.randn_like(origin)), origin)

    def compress(self, gradient: Tensor) -> Tensor:
        """`gradient` with its large entries shrunk, before draws are summed, where that keeps its `direction`."""
        return gradient

    def clip(self, gradient: Tensor) -> Tensor:
        """Likewise, with its large entries cut off, as AggMo has it."""
        return gradient

    def square_step(self, offset: Tensor, signs: Tensor) -> Tensor:
        """What the Square attack adds to a window whose perturbation is `offset`, given a random sign a channel."""
        hill = torch.hann_window(offset.shape[-1] + 2, periodic=False, dtype=offset.dtype, device=offset.device)[1:-1]
        return SQUARE_STEP * self.radius * self.direction(hill[:, None] * hill * signs * torch.rand_like(signs))

    def contains(self, points: Tensor, origin: Tensor) -> Tensor:
        """Whether each point is allowed, but for the rounding of float32, `(N,)`."""
        in_range = ((points >= 0) & (points <= 1)).flatten(1).all(1)
        return in_range & (self.distance(points - origin) <= self.eps * (1 + ROUNDING) + ROUNDING / 10)

    def to_json(self) -> dict[str, Any]:
        """The stored form. That of a user's own threat has a `name` too, since its code is not stored."""
        stored = {"norm": self.norm, "eps": float(self.eps)}
        return stored if type(self) in THREATS.values() else stored | {"name": str(self)}


class Linf(Threat):
    """No pixel moves by more than `eps`."""

    norm = "linf"
    axis = (255, "L∞ radius, in 255ths")
    # Where MMA training starts each image's radius, as in its paper.
    least_radius = 0.005

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.eps, Tensor) and self.eps > 1:
            raise InputError(f"eps={self.eps:g} exceeds the [0, 1] pixel range; did you mean {self.eps:g}/255?")

    def __str__(self) -> str:
        levels = float(self.eps) * 255
        name = "L∞" if type(self) is Linf else type(self).__name__
        whole = math.isclose(levels, round(levels), rel_tol=1e-6)
        return f"{name} {levels:.0f}/255" if whole else f"{name} {self.eps:g}"

    def distance(self, offsets: Tensor) -> Tensor:
        return offsets.abs().amax((1, 2, 3))

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def start(self, origin: Tensor) -> Tensor:
        return (origin + self.radius * (2 * torch.rand_like(origin) - 1)).clamp_(0, 1)

    def project(self, point: Tensor, origin: Tensor) -> Tensor:
        return point.clamp(origin - self.radius, origin + self.radius).clamp_(0, 1)

    def compress(self, gradient: Tensor) -> Tensor:
        return gradient.abs().sqrt_().copysign_(gradient)

    def clip(self, gradient: Tensor) -> Tensor:
        limit = gradient[0].numel() ** -0.5
        return gradient.clamp(-limit, limit)

    def square_step(self, offset: Tensor, signs: Tensor) -> Tensor:
        already_there = (offset * signs >= 0).all((1, 2, 3), keepdim=True)
        return 2 * self.radius * torch.where(already_there, -signs, signs)


class L2(Threat):
    """The image moves by at most `eps` in Euclidean distance."""

    norm = "l2"
    axis = (1, "L2 radius")
    least_radius = 0.5
    NEWTON_STEPS: ClassVar[int] = 4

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


@dataclass(frozen=True)
class StoredThreat:
    """What a stored result knows of a threat that its author defined."""

    norm: str
    eps: float
    name: str
    axis: ClassVar[tuple[float, str]] = Threat.axis

    def __str__(self) -> str:
        return self.name


THREATS: dict[str, type[Linf | L2]] = {"linf": Linf, "l2": L2}


def named(norm: str, eps: float) -> Linf | L2:
    one_of(THREATS, norm=norm)
    return THREATS[norm](eps)


def from_json(stored: Mapping[str, Any]) -> Threat | StoredThreat:
    return StoredThreat(**stored) if "name" in stored else named(**stored)


def check_threat(threat: object) -> None:
    if not isinstance(threat, Threat):
        raise InputError(f"threat={threat!r} must be a threat, such as squall.Linf(8 / 255) or squall.L2(0.5)")
