"""Step rules: how the attack loop turns a reading into the next point."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from squall.attacks.loop import Reading, Walk
from squall.core.threats import per_image


def cosine(progress: float) -> float:
    """From 1 down to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


def to_tanh(images: Tensor) -> Tensor:
    """Coordinates in which any step stays within [0, 1]."""
    return torch.atanh((2 * images - 1) * (1 - 1e-6))


def from_tanh(values: Tensor) -> Tensor:
    return (values.tanh() + 1) / 2


def accumulate(walk: Walk, name: str, value: Tensor, decay: float) -> Tensor:
    """Add `value` to the decaying sum that the walk keeps under `name`."""
    walk.memory[name] = value.add(walk.memory[name], alpha=decay) if name in walk.memory else value
    return walk.memory[name]


def adam(walk: Walk, gradient: Tensor) -> Tensor:
    """Adam's step for a learning rate of 1."""
    mean = accumulate(walk, "adam mean", 0.1 * gradient, 0.9) / (1 - 0.9 ** (walk.step + 1))
    square = accumulate(walk, "adam square", 0.001 * gradient.square(), 0.999) / (1 - 0.999 ** (walk.step + 1))
    return mean / (square.sqrt() + 1e-8)


@dataclass(frozen=True)
class Steepest:
    """A step of fixed size in the threat's steepest direction. A tensor `(N,)` gives each image its own size."""

    step_size: float | Tensor

    def __call__(self, walk: Walk, reading: Reading) -> Tensor:
        size = self.step_size[walk.index] if isinstance(self.step_size, Tensor) else self.step_size
        return walk.point + per_image(size) * walk.threat.direction(reading.gradient)


@dataclass(frozen=True)
class Momentum:
    """Steps along a decaying sum of gradients, shrinking from `reach` radii to nothing. The sum averages draws.

    Attributes:
        compress: Shrink large gradients first, so that a few outlying draws cannot outweigh the rest.
    """

    decay: float
    reach: float = 1.0
    compress: bool = False

    def __call__(self, walk: Walk, reading: Reading) -> Tensor:
        gradient = walk.threat.compress(reading.gradient) if self.compress else reading.gradient
        direction = walk.threat.direction(accumulate(walk, "velocity", gradient, self.decay))
        return walk.point + self.reach * cosine(walk.progress) * walk.threat.radius * direction


@dataclass(frozen=True)
class Aggregated:
    """AggMo: the mean direction of several momenta, with decays 0, 0.9, 0.99, ..., over clamped gradients."""

    reach: float
    momenta: int

    def __call__(self, walk: Walk, reading: Reading) -> Tensor:
        gradient = walk.threat.clip(reading.gradient)
        sums = [accumulate(walk, f"velocity {b}", gradient, 1 - 10.0**-b) for b in range(self.momenta)]
        return walk.point + self.reach * walk.threat.radius * sum(map(walk.threat.direction, sums)) / self.momenta


@dataclass(frozen=True)
class Halving:
    """APGD's rule: each image's step starts at two radii, and halves when its loss stops rising.

    On halving, the image returns to its best point so far, unless the model is random: that would be a lucky draw.
    """

    random: bool

    def __call__(self, walk: Walk, reading: Reading) -> Tensor:
        memory, loss = walk.memory, reading.loss
        point, gradient = walk.point, reading.gradient
        if walk.step == 0:
            memory |= {"previous": point, "peak": point, "peak gradient": gradient, "peak loss": loss}
            memory |= {"last loss": loss, "checked loss": loss, "rises": torch.zeros_like(loss)}
            memory |= {"reach": torch.full_like(loss, 2), "halved": torch.ones_like(loss, dtype=torch.bool)}
        higher = loss > memory["peak loss"]
        memory["peak loss"] = torch.where(higher, loss, memory["peak loss"])
        memory["peak"] = torch.where(per_image(higher), point, memory["peak"])
        memory["peak gradient"] = torch.where(per_image(higher), gradient, memory["peak gradient"])
        memory["rises"], memory["last loss"] = memory["rises"] + (loss > memory["last loss"]), loss

        if interval := self.intervals(walk.steps).get(walk.step):
            stalled = ~memory["halved"] & (memory["peak loss"] <= memory["checked loss"])
            halve = (memory["rises"] <= 0.75 * interval) | stalled
            memory |= {"halved": halve, "checked loss": memory["peak loss"], "rises": torch.zeros_like(loss)}
            memory["reach"] = torch.where(halve, memory["reach"] / 2, memory["reach"])
            if not self.random:
                point = torch.where(per_image(halve), memory["peak"], point)
                gradient = torch.where(per_image(halve), memory["peak gradient"], gradient)

        step = per_image(memory["reach"]) * walk.threat.radius * walk.threat.direction(gradient)
        ahead = walk.threat.project(point + step, walk.origin)
        drift, memory["previous"] = point - memory["previous"], point
        return ahead if walk.step == 0 else point + 0.75 * (ahead - point) + 0.25 * drift

    @staticmethod
    def intervals(steps: int) -> dict[int, int]:
        """The steps at which progress is checked, each with the number of steps since the check before."""
        found, step, interval = {}, 0, max(int(0.22 * steps), 1)
        while step < steps:
            step += interval
            found[step] = interval
            interval = max(interval - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
        return found
