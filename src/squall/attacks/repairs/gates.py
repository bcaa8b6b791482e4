"""For a model whose softmaxes or sigmoids are nearly hard, so that their gradient is zero or explodes."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from squall.attacks.repairs.base import Repair, has_gradient, name_of, through, under, unobserved

# The mean size that a gate's scores are brought down to. A sigmoid has lost over half of its slope there.
WARM_SCORES = 2.0
# Scores of up to this many times that size are those of an ordinary layer, and stay as they are.
COLD = 3
# A layer's deviation is taken on this many images, which is close enough and costs next to nothing.
DEVIATION_IMAGES = 4


class Warmed(TorchFunctionMode):
    """Raises the temperature of every saturated gate: in both passes, or only in the backward pass."""

    def __init__(self, forward: bool) -> None:
        super().__init__()
        self.forward = forward

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if func is F.gumbel_softmax:  # torch's own formula, in steps that this mode then sees
            noisy = (args[0] - torch.empty_like(args[0]).exponential_().log()) / kwargs["tau"]
            soft = self.__torch_function__(torch.softmax, types, (noisy, kwargs["dim"]))
            if self.forward or not kwargs["hard"]:
                return soft
            with unobserved():
                return through((noisy == noisy.amax(kwargs["dim"], keepdim=True)).to(soft.dtype), soft)
        out = func(*args, **kwargs)
        if name not in ("softmax", "log_softmax", "logsumexp", "sigmoid", "tanh") or out is args[0]:
            return out
        with unobserved():
            warm = warmed(func, name, args, kwargs, out)
            return out if warm is None else warm if self.forward else through(out.expand_as(warm), warm)


def warmed(func: Any, name: str, args: Any, kwargs: Any, out: Tensor) -> Tensor | None:
    """The gate's output at a higher temperature, or None if it needs none."""
    scores, axis = args[0], kwargs.get("dim", args[1] if len(args) > 1 else None)
    finite = scores.detach().float().where(scores.isfinite(), torch.nan)  # attention masks are infinite
    centred = finite if axis is None else finite - finite.nanmean(axis, keepdim=True)
    if not (temperature := float(centred.abs().nanmean()) / WARM_SCORES) > COLD:
        return None
    if name != "logsumexp":
        return func(scores / temperature, *args[1:], **kwargs)
    # torch.distributions takes a softmax as `scores - scores.logsumexp(keepdim=True)`.
    return scores - (scores / temperature).log_softmax(axis) if out.ndim == scores.ndim else None


class SmoothReLUs(TorchFunctionMode):
    """Gives each ReLU the slope of a softplus, `width` deviations of its input wide.

    A unit that is off has no gradient, though a step might switch it on. Training with one-step attacks or interval
    bounds leaves many such, and plain gradient attacks then end in local optima.
    """

    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if name_of(func) != "relu" or not has_gradient(args[0]):
            return func(*args, **kwargs)
        with unobserved():
            out = SoftplusBackward.apply(args[0], self.width)
            return args[0].copy_(out) if func.__name__ == "relu_" or kwargs.get("inplace") else out


class SoftplusBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, width: float) -> Tensor:
        deviation = x[:DEVIATION_IMAGES].float().std(correction=0).clamp_min(1e-20)
        context.slope = (x / (width * deviation)).sigmoid_()
        return x.relu()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.slope, None


WARM = Repair(
    "warm",
    "used a copy whose nearly hard softmaxes and gates have a higher temperature",
    under(partial(Warmed, forward=True)),
    helpers=("reattach",),
    exact=False,
)
WARM_BACKWARD = Repair(
    "warm-backward",
    "gave its nearly hard softmaxes and gates the gradient of a higher temperature",
    under(partial(Warmed, forward=False)),
    helpers=("reattach",),
    smooths_jumps=True,
)
