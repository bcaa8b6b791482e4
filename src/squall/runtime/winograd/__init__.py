"""3 x 3 convolutions by Winograd's algorithm, which torch does not use on a CPU."""

from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode

from squall.runtime.jit import in_parallel, team

NO_BIAS = np.empty(0, np.float32)
# The channels that one AVX-512 register holds.
LANES = 16
# Transformed filters are read again for every group of tiles, and so must stay in the processor's last cache.
MOST_FILTER_BYTES = 8 << 20


@cache
def available() -> bool:
    """Whether the kernels run here, and are the faster way. AMX's direct convolutions would outrun them."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or torch.cpu._is_amx_tile_supported() or team() is None:
        return False
    settings = import_module("numba").config  # importing Numba is slow
    return not (settings.DISABLE_JIT or settings.CPU_NAME or settings.CPU_FEATURES) and bool(settings.ENABLE_AVX)


def suits(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> bool:
    """Whether the kernels can make this call of `F.conv2d`, on enough pixels to repay transforming the filters."""
    if groups != 1 or weight.shape[2:] != (3, 3) or input.ndim != 4 or not input.is_cpu:
        return False
    (outputs, inputs), dtype = weight.shape[:2], precision(input)
    return (
        all(each in (1, (1, 1), [1, 1]) for each in (stride, padding, dilation))
        and dtype in ((torch.float32, torch.bfloat16) if torch.cpu._is_avx512_bf16_supported() else (torch.float32,))
        and inputs == input.shape[1]
        and (bias is None or bias.shape == (outputs,))
        and outputs % LANES == inputs % LANES == 0
        and input.numel() >= inputs * max(inputs, outputs) > 0
        and outputs * inputs * 16 * dtype.itemsize <= MOST_FILTER_BYTES
    )


def precision(x: Tensor) -> torch.dtype:
    casts = torch.is_autocast_enabled("cpu") and x.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if casts else x.dtype


class Winograd(TorchFunctionMode):
    """Takes over the convolutions that suit the kernels."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.conv2d or torch._C._are_functorch_transforms_active():
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if suits(*args, **kwargs):
                given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
                x = given["input"].to(precision(given["input"]), memory_format=torch.channels_last)
                return Convolution.apply(x, given["weight"], given.get("bias"), False)
        return func(*args, **kwargs)


def numbers(images: Tensor) -> np.ndarray:
    """Channels-last images as `(N, H, W, C)`. NumPy has no bfloat16, so that goes as its bits."""
    pixels = images.detach().permute(0, 2, 3, 1)
    return (pixels.view(torch.int16) if images.dtype == torch.bfloat16 else pixels).numpy()


def floats(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()


class Convolution(torch.autograd.Function):
    """At stride 1 and padding 1. `transposed` gives the adjoint, so the gradient is another such convolution."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        from squall.runtime.winograd import kernels  # importing Numba is slow

        context.save_for_backward(x if weight.requires_grad else None, weight)
        x = x.contiguous(memory_format=torch.channels_last)
        context.transposed = transposed
        count, _, height, width = x.shape
        shape = count, weight.shape[transposed], height, width
        out = torch.empty(shape, dtype=x.dtype, memory_format=torch.channels_last)
        filters = kernels.transform_filters(floats(weight), transposed, source := numbers(x))
        work = partial(kernels.convolve, source, filters, NO_BIAS if bias is None else floats(bias), numbers(out))
        in_parallel(work, count * ((height + 1) // 2))
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = context.saved_tensors, context.needs_input_grad
        of_x = Convolution.apply(gradient, weight, None, not context.transposed) if wanted[0] else None
        of_bias = gradient.sum((0, 2, 3), dtype=torch.float32) if wanted[2] else None
        if not wanted[1]:
            return of_x, None, of_bias, None
        images, outputs = (gradient, x) if context.transposed else (x, gradient)
        return of_x, conv2d_weight(images, weight.shape, outputs, padding=1), of_bias, None
