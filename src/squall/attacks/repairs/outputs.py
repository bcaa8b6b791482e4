"""For a model that disguises its scores, or that takes its images one by one. These combine with the other repairs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from squall.attacks.repairs.base import Repair, name_of
from squall.runtime.calling import Model

SQUASHES = {"softmax", "log_softmax", "sigmoid", "tanh", "argmax", "max"}


class Tap(TorchFunctionMode):
    """Collects the network's own logits, from before any softmax, vote or other disguise."""

    def __init__(self) -> None:
        super().__init__()
        self.heads: list[Tensor] = []
        self.squashed: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) in SQUASHES and args and args[0].ndim == 2 and args[0].is_floating_point():
            self.squashed.append(args[0])
        out = func(*args, **(kwargs or {}))
        if func is F.linear and out.ndim == 2:
            self.heads.append(out)
        return out


def with_heads(model: Model, images: Tensor) -> tuple[Tensor, Tensor]:
    """The model's output, and `(calls, N, classes)`: those of its classifying layers, or what it first squashes."""
    with Tap() as tap:
        out = model(images)

    def fits(logits: Tensor) -> bool:
        # All rows belong to a lone image. In a larger batch, copies of the images could lie in any order.
        return logits.shape[1] == out.shape[1] and len(out) in (1, len(logits))

    found = list(filter(fits, tap.heads)) or list(filter(fits, tap.squashed))[:1] or [out]
    return out, torch.cat(found).to(out.dtype).view(-1, *out.shape)


def tapped(model: Model, weights: Tensor | None = None) -> Model:
    """The mean of those heads, or their sum under `weights`."""

    def call(images: Tensor) -> Tensor:
        heads = with_heads(model, images)[1]
        return heads.mean(0) if weights is None else torch.tensordot(weights.to(heads), heads, 1)

    return call


def one_at_a_time(model: Model) -> Model:
    return lambda images: torch.cat([model(image) for image in images.split(1)])


TAP = Repair("tap", "read the logits from before its last steps", tapped, exact=False)
# The logits are the model's, but a seed gives each image other draws than it would get in a batch.
ONE_AT_A_TIME = Repair("one-at-a-time", "called it on one image at a time", one_at_a_time, exact=False)
