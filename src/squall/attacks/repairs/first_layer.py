"""For a model with anything at all in front of its network: the gradient skips all of it (BPDA)."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from squall.attacks.repairs.base import Repair, unobserved
from squall.attacks.repairs.fits import imitation
from squall.runtime.calling import Enough, Model


class FirstLayers(TorchFunctionMode):
    """Passes the input of each first layer, as `(N, C, H, W)`, through `change`.

    A first layer is a convolution that adds channels to an image, or a linear layer on a flattened image. A purifier
    with layers of its own has some too.
    """

    def __init__(self, shape: torch.Size, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.shape, self.change = shape[1:], change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and args[0].ndim == 4 and len(args[1]) > args[0].shape[1] == self.shape[0]:
            with unobserved():
                args = (self.change(args[0]), *args[1:])
        elif func is F.linear and args[0].shape[1:] == (self.shape.numel(),):
            with unobserved():
                args = (self.change(args[0].reshape(-1, *self.shape)).flatten(1), *args[1:])
        return func(*args, **(kwargs or {}))


class Join(torch.autograd.Function):
    """`value`. While the model runs, its own backward passes go on through `value`; the attack's go through `link`."""

    @staticmethod
    def forward(context: Any, value: Tensor, link: Tensor, running: list[bool]) -> Tensor:
        context.running = running
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        return (gradient, None, None) if context.running else (None, gradient, None)


def with_front_skipped(model: Model, images: Tensor, link: Callable[[Tensor], Tensor]) -> Tensor:
    """The model's logits. `link` takes a first layer's input, and gives a function of `images` to differentiate."""
    running = [True]

    def join(value: Tensor) -> Tensor:
        if len(value) != len(images) and len(images) > 1:
            return value
        return Join.apply(value, link(value).expand_as(value).to(value.dtype), running)

    with FirstLayers(images.shape, join):
        logits = model(images.detach())
    running.clear()
    return logits


def as_identity(model: Model) -> Model:
    def call(images: Tensor) -> Tensor:
        def link(value: Tensor) -> Tensor:
            return imitation(value, F.interpolate(images, value.shape[2:], mode="bilinear").expand_as(value))

        return with_front_skipped(model, images, link)

    return call


@torch.no_grad()
def first_layer_inputs(model: Model, images: Tensor, most: int | None = None) -> list[Tensor]:
    """What the first layers are given. The call ends once there are `most`, which spares the rest of the network."""
    found: list[Tensor] = []

    def keep(value: Tensor) -> Tensor:
        found.append(value.detach().to(images.dtype, copy=True))
        if len(found) == most:
            raise Enough
        return value

    with suppress(Enough), FirstLayers(images.shape, keep):
        model(images)
    return found


IDENTITY = Repair(
    "identity",
    "treated all that lies in front of its network as the identity or a small filter",
    as_identity,
    helpers=("bridge", "reattach", "straight-through"),
)
