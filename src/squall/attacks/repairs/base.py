"""What a repair is, and the pieces that repairs are made from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from squall.runtime.calling import Model


@dataclass(frozen=True)
class Repair:
    """A way to a gradient where a model hides its own. It acts on the attack's calls, and never changes the model.

    A repair may be wrong for a given model, or fail on it. The audit tries each and lets the model itself decide.

    Attributes:
        name: As results store it.
        words: What it does, to follow "the attack" in a finding.
        wrap: From a function of images to another, whose gradient is the repaired one.
        helpers: Other repairs to try along with it, since a gradient may be hidden in several places.
        exact: It leaves the logits as they are.
        smooths_jumps: It finds the very operations that jump, and gives each a slope.
    """

    name: str
    words: str
    wrap: Callable[[Model], Model]
    helpers: tuple[str, ...] = ()
    exact: bool = True
    smooths_jumps: bool = False


def through(value: Tensor, smooth: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `smooth`."""
    return value.detach() + (smooth - smooth.detach()).to(value.dtype)


def under(mode: Callable[[], TorchFunctionMode]) -> Callable[[Model], Model]:
    """A `Repair.wrap` that makes each call under a fresh `mode`."""

    def wrap(model: Model) -> Model:
        def call(images: Tensor) -> Tensor:
            with mode():
                return model(images)

        return call

    return wrap


@contextmanager
def unobserved() -> Iterator[None]:
    """For a repair's own arithmetic: other repairs do not see it, and its gradient is recorded in full precision."""
    # `inference_mode(False)` also switches gradients on.
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.inference_mode(False):
        yield


def name_of(func: Any) -> str:
    """The name of a torch function, the same for its method, operator and in-place forms, or of the property read."""
    name = getattr(func, "__name__", "")
    name = func.__self__.__name__ if name in ("__get__", "__set__") else name
    return name.strip("_").removesuffix("_per_tensor_affine")


def tensors_in(args: Any) -> list[Tensor]:
    """The tensors among a torch function's arguments, and in their lists."""
    flat = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else (arg,))]
    return [item for item in flat if isinstance(item, Tensor)]


def with_tensors(change: Callable[[Tensor], Tensor], args: Any) -> Any:
    """The arguments, with each of those tensors changed."""
    # A recursive inner function would be a reference cycle, and keep a repair's tensors alive after its call.
    if type(args) in (list, tuple):
        return type(args)(with_tensors(change, arg) for arg in args)
    return change(args) if isinstance(args, Tensor) else args


def has_gradient(value: object) -> bool:
    """Whether this is a tensor that was computed under autograd. Weights are not."""
    with torch._C.DisableTorchFunction():
        return isinstance(value, Tensor) and value.grad_fn is not None
