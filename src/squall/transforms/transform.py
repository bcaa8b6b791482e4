"""A transform: random parameters, and a deterministic function of them and the images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor

from squall.core.errors import InputError
from squall.transforms.images import chunk_length, collect, deal, prepare
from squall.transforms.ops import clip, full_precision
from squall.transforms.parameters import Bound, Parameter, Seed, Size, Uniform

Params = dict[str, Tensor]


@dataclass(frozen=True)
class Transform:
    """A named image transform in a group; a barrage takes at most one transform from each group.

    `function(images, **params)` gets contiguous float32 or float64 `(N, C, H, W)` images in [0, 1], which it must not
    change, and CPU tensors with a row an image. Its result is clipped to [0, 1]. One-channel images skip a transform
    that `needs_color`. `couple` adjusts a fresh draw whose parameters depend on each other.
    """

    name: str
    group: str
    function: Callable[..., Tensor] = field(repr=False)
    parameters: Mapping[str, Parameter] = field(default_factory=dict, hash=False)
    needs_color: bool = False
    couple: Callable[[Params], Params] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for key, parameter in self.parameters.items():
            if not isinstance(parameter, Parameter):
                raise InputError(f"parameters[{key!r}]={parameter!r} is not a distribution; use e.g. Uniform(0, 1)")

    def draw(self, n: int, size: Sequence[int]) -> Params:
        """Parameters for `n` images of `size` (height, width): CPU tensors, a row an image, from torch's generator."""
        size = check_request(n, size)
        params = {key: parameter.draw(n, size) for key, parameter in self.parameters.items()}
        return self.couple(params) if self.couple else params

    def apply(self, images: Tensor, params: Mapping[str, Any]) -> Tensor:
        """Transform float `(N, C, H, W)` images in [0, 1], each by its own row of `params`. Nothing is random."""
        work, dtype = prepare(images)
        params = self.check(params, len(work), (work.shape[2], work.shape[3]))
        if not len(work):
            return work.to(dtype)
        length = chunk_length(work)
        with full_precision(work):
            if len(work) <= length:
                return self.run(work, params).to(dtype)
            chunks = (
                self.run(chunk, {key: values[i * length : (i + 1) * length] for key, values in params.items()})
                for i, chunk in enumerate(deal(work, length))
            )
            return collect(enumerate(chain.from_iterable(chunks)), work).to(dtype)

    def run(self, images: Tensor, params: Params) -> Tensor:
        """`apply` for images and parameters that have been checked already."""
        if not self.suits(images.shape[1]):
            return images
        result = self.function(images, **params)
        if result.shape != images.shape:
            raise InputError(
                f"transform {self.name!r} turned images of shape {tuple(images.shape)} into {tuple(result.shape)}; "
                "its function must keep the shape"
            )
        return clip(result)

    def suits(self, channels: int) -> bool:
        """Whether the transform does anything to images with that many channels."""
        return channels == 3 or not self.needs_color

    def with_ranges(self, **ranges: tuple[Bound, Bound] | Parameter) -> Self:
        """A copy that draws the named parameters from other `(low, high)` ranges, or other distributions."""
        self._check_known(ranges)
        parameters = dict(self.parameters)
        for key, new in ranges.items():
            old = parameters[key]
            if isinstance(new, Parameter):
                if (new.shape, new.dtype) != (old.shape, old.dtype):
                    raise InputError(f"{key}={new} must draw {old.dtype} values of shape {old.shape} in {self.name!r}")
                # The limits belong to the transform's function, so they hold for any distribution.
                parameters[key] = replace(new, limits=old.limits) if isinstance(new, Uniform) else new
            elif isinstance(old, Uniform) and isinstance(new, Sequence) and len(new) == 2:
                try:
                    parameters[key] = replace(old, low=new[0], high=new[1])
                except ValueError as error:
                    raise InputError(f"{key}={new!r} in {self.name!r}: {error}") from None
            else:
                cure = "(low, high)" if isinstance(old, Uniform) else "a distribution such as Integers(0, 1)"
                raise InputError(f"{key}={new!r} cannot replace {old} in {self.name!r}; give {cure}")
        return replace(self, parameters=parameters)

    def features(self, params: Params, n: int, size: Size) -> Tensor:
        """The parameters of `n` images, scaled to [0, 1], as `(n, features)`."""
        columns = [parameter.features(params[key], size) for key, parameter in self.parameters.items()]
        return torch.cat([torch.empty(n, 0, device="cpu"), *columns], 1)

    def check(self, params: Mapping[str, Any], n: int, size: Size) -> Params:
        """`params`, of any dtype and device, as the CPU tensors that `function` expects for `n` images of `size`."""
        self._check_known(params)
        checked = {}
        for key, parameter in self.parameters.items():
            if key not in params and isinstance(parameter, Seed):
                checked[key] = parameter.draw(n, size)
                continue
            cure = f"get them from draw({n}, {size})"
            if key not in params:
                raise InputError(f"params lacks {key!r}, which {self.name!r} needs; {cure}")
            values, shape = torch.as_tensor(params[key], device="cpu").detach(), (n, *parameter.row_shape(size))
            if values.shape != shape:
                raise InputError(f"params[{key!r}] has shape {tuple(values.shape)}, not {shape}; {cure}")
            if values.dtype != torch.float64 or not parameter.dtype.is_floating_point:
                values = values.to(parameter.dtype)
            low, high = parameter.limits
            if (wrong := values[~(values.isfinite() & (low <= values) & (values <= high))]).numel():
                raise InputError(f"params[{key!r}] holds {float(wrong[0]):g}; {self.name!r} needs {low} to {high}")
            checked[key] = values
        return checked

    def _check_known(self, keys: Mapping[str, Any]) -> None:
        for key in keys:
            if key not in self.parameters:
                raise InputError(f"{self.name!r} has no parameter {key!r}; choose from {', '.join(self.parameters)}")


def check_request(n: int, size: Sequence[int]) -> Size:
    """`size` as (height, width), if a draw can be made for `n` such images."""
    if n < 0:
        raise InputError(f"n={n} is negative; give the number of images")
    if not isinstance(size, Sequence) or len(size) != 2 or min(size) < 1:
        raise InputError(f"size={size!r} is not (height, width); pass images.shape[-2:]")
    return int(size[0]), int(size[1])
