"""For a denoiser, a projection or a codec in front of the network, however it is written.

Such a step has a symmetric Jacobian. So the gradient at its input is its own response to a nudge along the gradient at
its output, which two more calls of the step measure. A nudge as large as an attack's also crosses the step's
thresholds, which the gradient of the step itself would not show.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from squall.attacks.repairs.base import Repair
from squall.attacks.repairs.first_layer import first_layer_inputs, with_front_skipped
from squall.attacks.repairs.fits import RIDGE, scaled
from squall.core.threats import lengths, per_image
from squall.runtime.calling import Model
from squall.runtime.seeding import rewinding

# The root mean square of a nudge, in pixel values. From 0.01 to 0.03 serve alike, and 0.003 crosses too few thresholds.
NUDGE = 0.02


class SymmetricBackward(torch.autograd.Function):
    """`images`, with the backward pass of a `step` that has a symmetric Jacobian."""

    @staticmethod
    def forward(context: Any, images: Tensor, step: Callable[[Tensor], Tensor]) -> Tensor:
        context.images, context.step = images.detach(), step
        return images.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        size = per_image(lengths(gradient)).clamp_min(1e-30) / (NUDGE * gradient[0].numel() ** 0.5)
        ahead, behind = (context.step((context.images + side * gradient / size).clamp(0, 1)) for side in (1, -1))
        return (ahead - behind) * size / 2, None


def as_symmetric(model: Model) -> Model:
    def call(images: Tensor) -> Tensor:
        layers = count()

        @rewinding
        def front(layer: int, points: Tensor) -> Tensor:
            return first_layer_inputs(model, points, layer + 1)[layer]

        def link(value: Tensor) -> Tensor:
            step = partial(front, next(layers))
            error, multiple = scaled(value.detach().float(), images.float())
            # A mere normalisation needs no measuring.
            return multiple if error < RIDGE else SymmetricBackward.apply(images, step)

        return with_front_skipped(model, images, link)

    return call


SYMMETRIC = Repair(
    "symmetric",
    "took the steps in front of its network for a denoiser, and measured their response along the gradient",
    as_symmetric,
    helpers=("bridge", "reattach", "straight-through"),
)
