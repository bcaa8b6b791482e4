"""For a model that rounds, casts to integers, compares with thresholds or takes an argmax."""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from squall.attacks.repairs.base import Repair, has_gradient, name_of, through, under, unobserved

ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "floordiv", "floor_divide", "fake_quantize"}
CASTS = {"to", "type", "type_as", "byte", "char", "short", "int", "long", "float", "half", "double"}
BIT_MASKS = {"and", "rshift", "lshift"}
COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
CHOICES = {"argmax": 1, "argmin": -1}
# A threshold becomes a sigmoid that is a tenth as wide as the spread of what it compares: narrow enough to follow a
# thermometer code's levels, and wide enough to reach most values.
SHARPNESS = 10


class StraightThrough(TorchFunctionMode):
    """Rounding has the gradient of the identity, a comparison that of a sigmoid, and an argmax that of a softmax."""

    def __init__(self) -> None:
        super().__init__()
        # Integer and boolean tensors cannot carry a gradient, so each has a float form here that does.
        self.floats: dict[int, tuple[Tensor, Tensor]] = {}
        # Likewise the softmax that goes with the indices of an argmax.
        self.shares: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if not any(has_gradient(arg) or id(arg) in self.floats or id(arg) in self.shares for arg in args):
            return func(*args, **kwargs)
        if name in ROUNDINGS and func.__name__ == f"{name}_":
            with unobserved():
                func(args[0].data, *args[1:], **kwargs)
            return args[0]
        out = func(*args, **kwargs)
        if not isinstance(out, Tensor) or out is args[0]:
            return out
        with unobserved():
            if name in CHOICES and (axis := kwargs.get("dim", args[1] if len(args) > 1 else None)) is not None:
                scores = CHOICES[name] * args[0].movedim(axis, -1)
                self.shares[id(out)] = out, sharpened(scores).softmax(-1).reshape(*out.shape, -1)
            elif (smooth := self.smooth(func, name, args, kwargs, out)) is not None and smooth.shape == out.shape:
                if out.is_floating_point():
                    return through(out, smooth)
                self.floats[id(out)] = out, through(out.float(), smooth)
        return out

    def smooth(self, func: Any, name: str, args: Any, kwargs: Any, out: Tensor) -> Tensor | None:
        """What stands in for `out` in the backward pass, if anything must."""
        floats = [self.floats[id(arg)][1] if id(arg) in self.floats else arg for arg in args]
        from_integers = any(new is not old for new, old in zip(floats, args, strict=True))
        if func is F.one_hot and id(args[0]) in self.shares:
            return self.shares[id(args[0])][1]
        if name == "getitem" and id(args[1]) in self.shares:  # a look-up in a code book
            shares = self.shares[id(args[1])][1]
            return torch.tensordot(shares, args[0].to(shares.dtype), 1) if len(args[0]) == shares.shape[-1] else None
        if name in COMPARISONS:
            return sharpened(COMPARISONS[name] * (floats[0] - floats[1])).sigmoid()
        if name in ROUNDINGS or kwargs.get("rounding_mode"):
            return floats[0] / args[1] if "div" in name else floats[0]
        if name in CASTS | BIT_MASKS:
            return floats[0] if from_integers or not out.is_floating_point() else None
        if not from_integers:
            return None
        if func is torch.where and len(args) == 3:
            return floats[0] * floats[1] + (1 - floats[0]) * floats[2]
        with suppress(RuntimeError, TypeError, IndexError):  # an index or a mask has no float form
            return func(*floats, **kwargs)
        return None


def sharpened(scores: Tensor) -> Tensor:
    return SHARPNESS * scores / scores.detach().float().std(correction=0).clamp_min(1e-6)


STRAIGHT_THROUGH = Repair(
    "straight-through",
    "passed gradients straight through its rounding, casts and thresholds",
    under(StraightThrough),
    helpers=("reattach",),
    smooths_jumps=True,
)
