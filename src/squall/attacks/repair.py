"""Views of a stranger's model with a gradient where it hides its own. None changes the model.

A view may be wrong for a given model, or fail on it. The audit tries them all and lets the model itself judge.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode

from squall.runtime.calling import Model

ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "floordiv", "floor_divide", "fake_quantize"}
CASTS = {"to", "type", "type_as", "byte", "char", "short", "int", "long"}
COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
SQUASHES = {"softmax", "log_softmax", "sigmoid", "tanh", "argmax"}


def through(value: Tensor, smooth: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `smooth`."""
    return value.detach() + (smooth - smooth.detach())


def stand_in(value: Tensor, source: Tensor) -> Tensor:
    """`value`, with the gradient that it would have if it were a multiple of `source`, as after normalisation."""
    axes = (0, 2, 3) if value.ndim == 4 else tuple(range(value.ndim))
    x, y = (t.detach().float() - t.detach().float().mean(axes, keepdim=True) for t in (source, value))
    slope = ((x * y).sum(axes, keepdim=True) / x.square().sum(axes, keepdim=True)).nan_to_num(1.0, 1.0, 1.0)
    return through(value, slope.to(value.dtype) * source.to(value.dtype))


def name_of(func: Any) -> str:
    return getattr(func, "__name__", "").strip("_").removesuffix("_per_tensor_affine")


class StraightThrough(TorchFunctionMode):
    """Passes gradients through rounding and integer casts, and gives comparisons the slope of a sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        # Integer and boolean tensors cannot carry a gradient, so each has a float twin that does.
        self.floats: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        first = args[0] if args else None
        if not isinstance(first, Tensor) or not (first.requires_grad or id(first) in self.floats):
            return func(*args, **kwargs)
        if name in ROUNDINGS and func.__name__ == f"{name}_":
            func(first.data, *args[1:], **kwargs)
            return first
        out = func(*args, **kwargs)
        smooth = self.smooth(func, name, args, kwargs, out) if isinstance(out, Tensor) else None
        if smooth is None:
            return out
        if out.is_floating_point():
            return through(out, smooth.to(out.dtype))
        self.floats[id(out)] = out, through(out.float(), smooth)
        return out

    def smooth(self, func: Any, name: str, args: Any, kwargs: Any, out: Tensor) -> Tensor | None:
        """What stands in for `out` in the backward pass, if anything must."""
        first = args[0]
        if id(first) in self.floats:
            as_float = self.floats[id(first)][1]
            if name in CASTS | ROUNDINGS | {"and", "rshift", "lshift", "float", "half", "double"}:
                return as_float
            return func(as_float, *args[1:], **kwargs) if name not in {"where", "invert", "or"} else None
        if name in ROUNDINGS or kwargs.get("rounding_mode") or (name in CASTS and not out.is_floating_point()):
            return first / args[1] if "div" in name else first
        if name in COMPARISONS:
            gap = COMPARISONS[name] * (first - args[1])
            return torch.sigmoid(10 * gap / gap.detach().std(correction=0).clamp_min(1e-6))
        return None


class Recording(TorchFunctionMode):
    """Records gradients under `no_grad`, and lets tensors that carry one leave for NumPy all the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name in ("numpy", "array"):
            args = (args[0].detach(), *args[1:])
        if name == "set_grad_enabled":
            return func(*args, **(kwargs or {}))
        with torch.inference_mode(False), torch.enable_grad():
            return func(*args, **(kwargs or {}))


class Reattached(Recording):
    """Also keeps gradients that the model detaches, or rewrites in a hook."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name == "register_hook":
            return None
        if name == "detach" or func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]
        return super().__torch_function__(func, types, args, kwargs)


class Bridge(Recording):
    """Counts all that happens before the network's first layer as the identity (BPDA).

    A first layer is any that takes something shaped like the images. The last of them wins, so a purifier with
    layers of its own is skipped too.
    """

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.images = images

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and args[0].shape[:2] == self.images.shape[:2] and len(args[1]) > args[0].shape[1]:
            args = (self.join(args[0], partial(F.interpolate, size=args[0].shape[2:], mode="bilinear")), *args[1:])
        elif func is F.linear and args[0].shape == self.images.flatten(1).shape:
            args = (self.join(args[0], partial(torch.flatten, start_dim=1)), *args[1:])
        return super().__torch_function__(func, types, args, kwargs)

    def join(self, value: Tensor, reshape: Model) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            return stand_in(value, reshape(self.images))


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


def under(mode: Callable[[], TorchFunctionMode], model: Model) -> Model:
    def call(images: Tensor) -> Tensor:
        with mode():
            return model(images)

    return call


def bridged(model: Model) -> Model:
    def call(images: Tensor) -> Tensor:
        with Bridge(images):
            return model(images.detach())

    return call


def bypassed(model: Model) -> Model:
    """Counts each custom module that has no weights and keeps its input's shape as the identity, or as a ReLU."""

    def bypass(module: nn.Module, inputs: tuple[Any, ...], out: Any) -> Tensor | None:
        custom = not type(module).__module__.startswith("torch.") and next(module.parameters(), None) is None
        x = inputs[0] if len(inputs) == 1 else None
        if not (custom and isinstance(x, Tensor) and isinstance(out, Tensor) and x.shape == out.shape):
            return None
        return stand_in(out, x.relu() if x.min() < 0 <= out.min() else x) if x.requires_grad else None

    def call(images: Tensor) -> Tensor:
        with register_module_forward_hook(bypass):  # type: ignore[arg-type]
            return model(images)

    return call


def tapped(model: Model) -> Model:
    """The mean output of the model's classifying layers or, where it has none, what it feeds its first squash."""

    def call(images: Tensor) -> Tensor:
        with Tap() as tap:
            out = model(images)
        heads = [logits for logits in tap.heads if logits.shape == out.shape]
        found = heads or [logits for logits in tap.squashed if logits.shape == out.shape][:1]
        return torch.stack(found).mean(0).to(out.dtype) if found else out

    return call


def jittered(model: Model, sigma: float) -> Model:
    """`model` behind Gaussian input noise. Its mean gradient is smooth where the model's own is jagged."""
    return lambda images: model((images + sigma * torch.randn_like(images)).clamp(0, 1))


def with_surrogate(model: Model, surrogate: Model) -> Model:
    """The model's logits, with the surrogate's gradient."""

    def call(images: Tensor) -> Tensor:
        with torch.no_grad():
            logits = model(images.detach())
        return through(logits, surrogate(images))

    return call


REPAIRS: dict[str, Callable[[Model], Model]] = {
    "straight-through": partial(under, StraightThrough),
    "reattach": partial(under, Reattached),
    "bridge": bridged,
    "bypass": bypassed,
    "tap": tapped,
}


def repaired(model: Model, repairs: tuple[str, ...]) -> Model:
    for name in repairs:
        model = REPAIRS[name](model)
    return model
