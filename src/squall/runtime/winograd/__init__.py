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
# The channels that one AVX-512 register holds, or two of AVX2.
LANES = 16
# Transformed filters are read again for every group of tiles, and so must stay in the processor's last cache.
MOST_FILTER_BYTES = 8 << 20


@cache
def available() -> bool:
    """Whether the kernels run here, and are the faster way. AMX's direct convolutions would outrun them."""
    if (
        torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512")
        or torch.cpu._is_amx_tile_supported()
        or team() is None
    ):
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
    """Images as `(N, H, W, C)`. NumPy has no bfloat16, so that goes as its bits."""
    pixels = images.detach().permute(0, 2, 3, 1).contiguous()
    return (pixels.view(torch.int16) if images.dtype == torch.bfloat16 else pixels).numpy()


def floats(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
    added: Tensor | None = None,
    gate: Tensor | None = None,
    rectify: bool = False,
) -> Tensor:
    """Without autograd. `added` and `gate` are like the result, which is zero wherever `gate` is not positive."""
    from squall.runtime.winograd import kernels  # importing Numba is slow

    count, _, height, width = x.shape
    shape = count, weight.shape[transposed], height, width
    out, source = torch.empty(shape, dtype=x.dtype, memory_format=torch.channels_last), numbers(x)
    others = (source[:0] if each is None else numbers(each) for each in (added, gate))
    ending = NO_BIAS if bias is None else floats(bias), *others, rectify
    filters = kernels.transform_filters(floats(weight), transposed, source)
    in_parallel(partial(kernels.convolve, source, filters, ending, numbers(out)), count * ((height + 1) // 2))
    return out


class Convolution(torch.autograd.Function):
    """At stride 1 and padding 1. `transposed` gives the adjoint, so the gradient is another such convolution."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        context.transposed = transposed
        return convolve(x, weight, bias, transposed=transposed)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = context.saved_tensors, context.needs_input_grad
        of_x = Convolution.apply(gradient, weight, None, not context.transposed) if wanted[0] else None
        of_bias = gradient.sum((0, 2, 3), dtype=torch.float32) if wanted[2] else None
        if not wanted[1]:
            return of_x, None, of_bias, None
        images, outputs = (gradient, x) if context.transposed else (x, gradient)
        return of_x, conv2d_weight(images, weight.shape, outputs, padding=1), of_bias, None


class FrozenBlock(torch.autograd.Function):
    """`relu(x + second(relu(first(x))))` for two weights with their biases, which get no gradient.

    The sums and ReLUs are done while the convolutions' results are still in registers.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> Tensor:
        with torch._C.DisableTorchFunction():
            hidden = convolve(x, *first, rectify=True)
            out = convolve(hidden, *second, added=x, rectify=True)
        context.save_for_backward(hidden, out, first[0], second[0])
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, out, first, second = context.saved_tensors
        gradient = torch.ops.aten.threshold_backward(gradient, out, 0)
        of_hidden = convolve(gradient, second, transposed=True, gate=hidden)
        return convolve(of_hidden, first, transposed=True, added=gradient), None, None
