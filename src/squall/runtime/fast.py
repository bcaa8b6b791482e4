"""Running a classifier faster, for attacks and training. Scoring never does."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from squall.runtime import winograd
from squall.runtime.calling import Model
from squall.runtime.state import own_generators


@dataclass(frozen=True)
class Plan:
    """How a model is run. A run stores its plan, so that it resumes with the same."""

    bfloat16: bool = False
    channels_last: bool = False
    fold: bool = False
    compile: bool = False
    winograd: bool = False
    graph: bool = False


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 natively. Where it is emulated it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


class PooledNoise(TorchFunctionMode):
    """Serves Gaussian noise, uniform noise and dropout as windows, at random places, into pools drawn in advance.

    Each draw has the right distribution, but two may overlap, which an attacker can afford and a scorer cannot. In
    return a draw costs only a copy, and one seed gives the same noise in any precision and layout, so that a plan can
    be checked against its model.
    """

    # The least number of places at which a window may start, so that two draws seldom overlap much.
    SPARE = 1 << 20

    def __init__(self) -> None:
        super().__init__()
        self.pools: dict[tuple[Any, ...], Tensor] = {}

    @staticmethod
    def serves(func: Any, args: Any, kwargs: Any) -> bool:
        if func is F.dropout:
            return kwargs["training"] and 0 < kwargs["p"] < 1
        if func in (Tensor.normal_, Tensor.uniform_):
            return kwargs.get("generator") is None and args[0].is_floating_point()
        if func is torch.normal:  # as torch.distributions calls it
            return not kwargs and len(args) == 2 and all(isinstance(arg, Tensor) for arg in args)
        if func in (torch.randn, torch.rand):
            return bool(args) and kwargs.keys() <= {"device", "dtype"}
        return func in (torch.randn_like, torch.rand_like) and not kwargs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.serves(func, args, kwargs):
            return func(*args, **kwargs)
        if func is F.dropout:
            mask = (self.window(torch.rand, args[0]) >= kwargs["p"]).to(args[0].dtype).div_(1 - kwargs["p"])
            return args[0].mul_(mask) if kwargs["inplace"] else args[0] * mask
        if func is Tensor.normal_:
            given = {"mean": 0, "std": 1} | dict(zip(("mean", "std"), args[1:], strict=False)) | kwargs
            return self.fill(args[0], torch.randn, given["std"], given["mean"])
        if func is Tensor.uniform_:
            given = {"from": 0, "to": 1} | dict(zip(("from", "to"), args[1:], strict=False)) | kwargs
            return self.fill(args[0], torch.rand, given["to"] - given["from"], given["from"])
        if func is torch.normal:
            mean, deviation = torch.broadcast_tensors(*(arg.detach() for arg in args))
            return torch.addcmul(mean, deviation, self.window(torch.randn, mean.flatten()).view_as(mean))
        if func in (torch.randn, torch.rand):
            empty = torch.empty(*args, **kwargs)
            return self.window(func, empty.view(-1)).view_as(empty).clone()
        return self.window(torch.randn if func is torch.randn_like else torch.rand, args[0]).clone()

    def fill(self, tensor: Tensor, sample: Callable[..., Tensor], scale: float, shift: float) -> Tensor:
        torch.mul(self.window(sample, tensor), scale, out=tensor.data)
        return tensor.add_(shift) if shift else tensor

    def window(self, sample: Callable[..., Tensor], like: Tensor) -> Tensor:
        size = max(self.SPARE, 1 << like.numel().bit_length())
        key = (sample, size, like.dtype, like.device)
        if key not in self.pools:
            self.pools[key] = sample(2 * size, generator=torch.Generator().manual_seed(size)).to(like)
        noise = self.pools[key].narrow(0, int(torch.randint(size, ())), like.numel())
        if like.ndim != 4:
            return noise.view(like.shape)
        noise = noise.view(like.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
        return noise.contiguous() if like.is_contiguous() else noise


class DenseNoise(TorchFunctionMode):
    """Fills channels-last tensors with noise in the order of their memory, which a CPU does ten times as fast."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func in (torch.randn_like, torch.rand_like)
            and not kwargs
            and args[0].ndim == 4
            and not args[0].is_contiguous()
        ):
            return func(args[0].permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return func(*args, **(kwargs or {}))


def frozen_copy(model: nn.Module) -> nn.Module:
    """A copy of the modules that shares the model's weights, and records no gradient for them."""
    shared: dict[int, Any] = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
    # A copied generator would show the attacker the very draws that the scorer is about to use.
    shared |= {id(generator): generator for generator in own_generators(model)}
    return copy.deepcopy(model, shared)


def foldable_pairs(model: nn.Module, example: Tensor) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Convolutions whose output goes straight into a BatchNorm with stored statistics, found by running the model."""
    makers: dict[int, tuple[nn.Conv2d, Tensor]] = {}
    pairs: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []
    calls: Counter[nn.Module] = Counter()

    def note(module: Any, inputs: Any, output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.Conv2d):
            makers[id(output)] = module, output
        elif id(inputs[0]) in makers and not module.training and module.running_var is not None:
            pairs.append((makers[id(inputs[0])][0], module))

    layers = [m for m in model.modules() if isinstance(m, nn.Conv2d) or type(m) is nn.BatchNorm2d]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    with torch.no_grad():
        model(example)
    for hook in hooks:
        hook.remove()
    seen = Counter(pairs)
    return [(conv, norm) for (conv, norm), count in seen.items() if calls[conv] == calls[norm] == count]


def fold(conv: Any, norm: Any) -> None:
    """Move the BatchNorm into the convolution. The weights are scaled on each call, after any noise has joined them."""
    scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    shift = (norm.bias if norm.affine else 0) - norm.running_mean * scale
    convolve = partial(type(conv)._conv_forward, conv)

    def folded(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return convolve(x, weight * scale.view(-1, 1, 1, 1), shift if bias is None else shift + bias * scale)

    conv._conv_forward = folded
    norm.forward = lambda x: x


def tuned(model: nn.Module, plan: Plan, example: Tensor, noise: TorchFunctionMode | None = None) -> Model:
    """The model under `plan`. Its answers may differ, so `planner` checks them first."""
    runnable: Any = model
    if plan.fold:
        runnable = frozen_copy(model)
        for conv, norm in foldable_pairs(runnable, example):
            fold(conv, norm)
    if plan.compile:
        runnable = torch.compile(runnable, dynamic=True)

    def call(images: Tensor) -> Tensor:
        if plan.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        precision = torch.autocast(images.device.type, torch.bfloat16) if plan.bfloat16 else nullcontext()
        convolutions = winograd.Winograd() if plan.winograd and winograd.available() else nullcontext()
        with precision, convolutions, nullcontext() if noise is None or plan.compile else noise:
            return runnable(images)

    return call
