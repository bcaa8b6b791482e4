"""The one attack loop. A gradient source reads the model, a step rule moves, and the threat projects."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from squall.core.threats import Threat

# To drop settled images the host must wait for the device, which then runs idle. So it looks only this often.
DEVICE_STEPS = 16


class Reading(NamedTuple):
    """What a source learned at the current points, averaged over its draws."""

    loss: Tensor  # (N,)
    gradient: Tensor  # (N, C, H, W)
    logits: Tensor  # (N, classes)


@dataclass
class Walk:
    """The images that are still under attack. Every tensor has a row an image, so settled images can leave."""

    threat: Threat
    origin: Tensor
    labels: Tensor
    point: Tensor
    index: Tensor  # each image's place in the batch that the attack was given
    steps: int
    step: int = 0
    memory: dict[str, Tensor] = field(default_factory=dict)  # for rules and callbacks: momentum, step sizes, ...

    @property
    def progress(self) -> float:
        return self.step / self.steps

    def keep(self, rows: Tensor) -> "Walk":
        return replace(
            self,
            threat=self.threat.take(rows),
            origin=self.origin[rows],
            labels=self.labels[rows],
            point=self.point[rows],
            index=self.index[rows],
            memory={name: value[rows] for name, value in self.memory.items()},
        )


GradientSource = Callable[[Tensor, Tensor], Reading]
"""From points and labels to a reading."""

Rule = Callable[[Walk, Reading], Tensor]
"""The next points, before projection."""

Callback = Callable[[Walk, Reading], Tensor | None]
"""Sees every reading, and may return a mask of the images that need no further step. They may yet get a few."""


def ascend(
    source: GradientSource,
    rule: Rule,
    threat: Threat,
    images: Tensor,
    labels: Tensor,
    *,
    steps: int,
    start: Tensor | None = None,
    callbacks: tuple[Callback, ...] = (),
    memory: dict[str, Tensor] | None = None,
) -> Tensor:
    """Climb the source's loss from `start` (by default a random point) and return each image's last point.

    `memory` lets a rule go on where an earlier climb stopped; it is kept up to date until an image leaves.
    Nothing is checked and no mode is changed. Without callbacks nothing is read back from the device.
    """
    point = threat.start(images) if start is None else start
    walk = Walk(threat, images, labels, point, torch.arange(len(images), device=images.device), steps)
    walk.memory = {} if memory is None else memory
    final, every = torch.empty_like(images), 1 if images.device.type == "cpu" else DEVICE_STEPS
    settled: Tensor | None = None
    for step in range(steps):
        walk.step = step
        reading = source(walk.point, walk.labels)
        for callback in callbacks:
            if (found := callback(walk, reading)) is not None:
                settled = found if settled is None else settled | found
        if settled is not None and (step + 1) % every == 0:
            if len(rows := (~settled).nonzero()[:, 0]) < len(settled):
                final.index_copy_(0, walk.index, walk.point)
                if not len(rows):
                    return final
                walk, reading = walk.keep(rows), Reading(*(part[rows] for part in reading))
            settled = None
        walk.point = walk.threat.project(rule(walk, reading), walk.origin)
    return final.index_copy_(0, walk.index, walk.point)
