"""Calling a stranger's model and handing it back untouched."""

import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from squall.runtime.memory import out_of_memory
from squall.runtime.seeding import Generator, adopting, fingerprint, fresh_seed, preserved, seeded

Model = Callable[[Tensor], Tensor]


@contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """Lend `model` to the block with autograd on, and restore its modes, buffers, gradients and generators after.

    Norm layers use their stored statistics. Other layers keep their mode, so noise that is on stays on.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"the model must be an nn.Module, not {type(model).__name__}; wrap it in one")
    modes = {module: module.training for module in model.modules()}
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    with torch.inference_mode(False), adopting(own_generators(model)):
        buffers = [(m, name, b, b.clone()) for m in modes for name, b in m.named_buffers(recurse=False)]
        try:
            for parameter in gradients:
                parameter.grad = None
            for module in modes:
                module.training &= not isinstance(module, _NormBase)
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            for module, name, buffer, saved in buffers:
                setattr(module, name, buffer)
                if not torch.equal(buffer, saved):
                    buffer.data.copy_(saved)


def in_front(layer: nn.Module, model: nn.Module) -> nn.Module:
    """`layer` and then `model`, in the mode that `model` has. `train()` would reset the layers inside."""
    both = nn.Sequential(layer, model)
    both.training = layer.training = model.training
    return both


def own_generators(model: nn.Module) -> list[Generator]:
    """The generators that the model's modules keep as attributes."""
    values = {id(value): value for module in model.modules() for value in vars(module).values()}.values()
    return [v for v in values if isinstance(v, Generator) and not isinstance(v, random.SystemRandom)]


def device_and_dtype(model: nn.Module, images: Tensor) -> tuple[torch.device, torch.dtype]:
    """The device and precision of the model's weights; those of `images` when it has none."""
    tensors = itertools.chain(model.parameters(), model.buffers(), [images])
    first = next(tensor for tensor in tensors if tensor.is_floating_point())
    return first.device, first.dtype


def checked(model: Model, dtype: torch.dtype) -> Model:
    """`model` on a copy of the images in its own precision, since it may write to them, giving float32 or wider."""

    def call(images: Tensor) -> Tensor:
        logits = model(images.to(dtype, copy=True))
        if not isinstance(logits, Tensor):
            raise ValueError(f"the model returns a {type(logits).__name__}; wrap it to return the logits alone")
        if logits.ndim == len(images) == 1:  # a bare `squeeze` in the model takes a batch of one with it
            logits = logits[None]
        if logits.ndim != 2 or len(logits) != len(images) or logits.shape[1] < 2:
            raise ValueError(
                f"the model returns shape {tuple(logits.shape)} for {len(images)} images; "
                f"it must return ({len(images)}, classes), a logit for each of two classes or more"
            )
        return logits.to(images.device, torch.promote_types(logits.dtype, torch.float32))

    return call


def isolated(model: Model) -> Model:
    """`model`, kept from reseeding the generators that the attack draws from. Only for one that does not vary."""

    def call(images: Tensor) -> Tensor:
        with preserved():
            return model(images)

    return call


@torch.no_grad()
def first_call(model: Model, images: Tensor) -> Tensor:
    """The model's logits, with a failure put in words."""
    try:
        return model(images)
    except Exception as error:
        if isinstance(error, ValueError) or out_of_memory(error):
            raise
        raise ValueError(
            f"the model fails on images of shape {tuple(images.shape)} ({type(error).__name__}: {error}); "
            "check that their size and channels are those that it expects"
        ) from error


class Sampling(TorchFunctionMode):
    """Notes whether torch draws at all, which shows a generator that the model seeds and then hides or restores."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= getattr(func, "__name__", "").startswith(
            ("rand", "normal_", "uniform_", "bernoulli", "multinomial")
        )
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def randomness(model: Model, images: Tensor, calls: int = 3) -> str:
    """`"fresh"` if calls differ, `"frozen"` if the model resets a generator so that they do not, or `"none"`.

    A model that moves a generator on counts as fresh even when these few answers happen to agree.
    """
    with seeded(fresh_seed()):
        before = fingerprint()
        with Sampling() as sampling:
            first = first_call(model, images)
        after = fingerprint()
        for _ in range(calls - 1):
            if not torch.allclose(model(images), first, rtol=1e-5, atol=1e-7, equal_nan=True) or fingerprint() != after:
                return "fresh"
    return "none" if before == after and not sampling.seen else "frozen"
