"""Step rules: how the attack loop turns a reading into the next point."""

from dataclasses import dataclass

from torch import Tensor

from squall.attacks.loop import Reading, Walk
from squall.threats import per_image


@dataclass(frozen=True)
class Steepest:
    """A step of fixed size in the threat's steepest direction. A tensor `(N,)` gives each image its own size."""

    step_size: float | Tensor

    def __call__(self, walk: Walk, reading: Reading) -> Tensor:
        size = self.step_size[walk.index] if isinstance(self.step_size, Tensor) else self.step_size
        return walk.point + per_image(size) * walk.threat.direction(reading.gradient)
