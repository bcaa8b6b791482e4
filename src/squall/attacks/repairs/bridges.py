"""For a model with an opaque step anywhere in it: the gradient crosses just that step, and is true on either side."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode

from squall.attacks.repairs.base import Repair, has_gradient, name_of, through, unobserved, with_tensors
from squall.attacks.repairs.fits import imitation
from squall.runtime.calling import Model

EXITS = {"numpy", "array", "tolist"}
# Fresh memory often holds an earlier copy of the images, which would pass for a step's output.
UNFILLED = {"empty", "empty_like", "new_empty"}
# A tensor that comes back is the output of the step that another went into if they correlate this well. Filters and
# codecs leave more, even of a noisy image, and noise or a mask has far less.
LEAST_CORRELATION = 0.2
# Rounding to 8 bits changes a correlation by less than this.
AS_WELL = 1e-3


class Bridge(TorchFunctionMode):
    """Notes each tensor whose gradient is cut, and joins it to the like tensor that later comes back without one."""

    def __init__(self) -> None:
        super().__init__()
        self.cut: dict[torch.Size, dict[int, Tensor]] = {}
        # Each tensor that has been looked at, and what to use in its place.
        self.joined: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if getattr(func, "__name__", "") in ("__get__", "__set__") and name != "data":
            return func(*args, **kwargs)
        if name in UNFILLED:
            (fresh := func(*args, **kwargs)).data.zero_()
            return fresh
        args = with_tensors(self.join, args) if self.cut else args
        if not args or not has_gradient(first := args[0]):
            return func(*args, **kwargs)
        if name in EXITS:
            self.note(first)
            with unobserved():
                return func(first.detach(), *args[1:], **kwargs)
        out = func(*args, **kwargs)
        # With autograd off, this may be inside a custom Function, whose backward pass may be false.
        if isinstance(out, Tensor) and not (has_gradient(out) and torch.is_grad_enabled()):
            self.note(first)
        return out

    def note(self, tensor: Tensor) -> None:
        with unobserved():
            # Images that leave one by one may come back as a batch.
            for source in filter(has_gradient, (tensor, tensor._base)):
                self.cut.setdefault(source.shape, {})[id(source)] = source  # type: ignore[union-attr,assignment]

    def join(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.joined:
            return self.joined[id(tensor)][1]
        with torch._C.DisableTorchFunction():
            opaque = not tensor.requires_grad or isinstance(tensor.grad_fn, BackwardCFunction)
            if not (opaque and tensor.is_floating_point() and tensor.shape in self.cut):
                return tensor
        with unobserved():
            sources = [source.to(tensor.device) for source in self.cut[tensor.shape].values()]
            fit = correlations(sources, tensor).abs()
            if not fit.max() > LEAST_CORRELATION:
                return tensor
            # Of sources that fit about as well, a later one may have been rounded, and have no slope left.
            source = sources[int((fit >= fit.max() - AS_WELL).int().argmax())]
            self.joined[id(tensor)] = tensor, through(tensor, imitation(tensor, source))
        return self.joined[id(tensor)][1]


def correlations(sources: list[Tensor], value: Tensor) -> Tensor:
    """One source at a time, since a model may cut dozens of tensors as large as the batch."""

    def centred(tensor: Tensor) -> Tensor:
        flat = tensor.detach().flatten().float()
        return flat - flat.mean()

    y = centred(value)
    return (torch.stack([x @ y / (x @ x).sqrt() for x in map(centred, sources)]) / (y @ y).sqrt()).nan_to_num(0, 0, 0)


def bridged(model: Model) -> Model:
    def call(images: Tensor) -> Tensor:
        with Bridge() as bridge:
            logits = model(images)
        return bridge.join(logits)

    return call


def bypassed(model: Model) -> Model:
    """Crosses each module that keeps its input's shape, and either cuts the gradient or is custom without weights."""

    def bypass(module: nn.Module, inputs: tuple[Any, ...], out: Any) -> Tensor | None:
        with unobserved():
            if not (inputs and has_gradient(inputs[0]) and isinstance(out, Tensor) and inputs[0].shape == out.shape):
                return None
            custom = not type(module).__module__.startswith("torch.") and next(module.parameters(), None) is None
            return through(out, imitation(out, inputs[0])) if custom or not out.requires_grad else None

    def call(images: Tensor) -> Tensor:
        with register_module_forward_hook(bypass):  # type: ignore[arg-type]
            return model(images)

    return call


BRIDGE = Repair(
    "bridge",
    "joined the gradient across the steps that leave PyTorch",
    bridged,
    helpers=("reattach", "straight-through"),
)
BYPASS = Repair("bypass", "replaced the gradient of its custom modules by that of a filter or a ReLU", bypassed)
