"""Triton kernels for the loops that would take a GPU thousands of launches as tensor operations.

A transform uses its kernels on a device only once they have agreed there with its tensor form, forward and backward.
"""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from squall.core.errors import error_words
from squall.runtime.calling import attempt

Example = Callable[[Tensor], Tensor]
"""A transform with fixed parameters, for two RGB images."""

# The example's rows are longer than a warp, and its planes than a block, so that a race between threads can show.
EXAMPLE_SHAPE = (2, 3, 40, 70)
# The mean error that the two forms may differ by, as a share of the mean value. They may stop a step apart.
TOLERANCE = 0.02

_forced: ContextVar[bool | None] = ContextVar("forced", default=None)


def serve(values: Tensor, example: Example) -> bool:
    """Whether the kernels, rather than the tensor form, work on these values."""
    if (forced := _forced.get()) is not None:
        return forced
    return values.is_cuda and values.dtype == torch.float32 and agrees(example, values.device)


@cache
def agrees(example: Example, device: torch.device) -> bool:
    """Triton also needs a C compiler and a recent GPU, which only a try can show."""
    if not find_spec("triton"):
        return False
    images, weights = torch.rand(2, *EXAMPLE_SHAPE, generator=torch.Generator().manual_seed(0), device="cpu").to(device)

    def run(forced: bool) -> tuple[Tensor, Tensor]:
        token = _forced.set(forced)
        try:
            # Apart from whatever repair or recomputation the first call happens to be under.
            with torch._C.DisableTorchFunction(), torch.inference_mode(False), saved_tensors_hooks(Tensor.detach, same):
                out = example(points := images.clone().requires_grad_())
                return out.detach(), torch.autograd.grad(out, points, weights.clone())[0]
        finally:
            _forced.reset(token)

    def close() -> bool:
        return all(
            (a - b).abs().mean() <= TOLERANCE * b.abs().mean() for a, b in zip(run(True), run(False), strict=True)
        )

    if (found := attempt(close)) is not True:
        cause = "differ from the tensor form" if found is False else f"fail ({error_words(found)})"
        warnings.warn(f"the Triton kernels of {example.__module__} {cause}; it runs without them, slowly", stacklevel=1)
    return found is True


def same(tensor: Tensor) -> Tensor:
    return tensor


def load(name: str) -> ModuleType:
    """A module of kernels. It imports Triton, which not every platform has."""
    return import_module(f"{__name__}.{name}")


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, enable_fp_fusion=True, **options)
