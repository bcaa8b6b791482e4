"""The 25 image transforms of BaRT (Raff, Sylvester, Forsyth and McLean, CVPR 2019), batched and differentiable."""

from squall.core.errors import InputError
from squall.transforms import color, contrast, denoise, fft, grey, jpeg, noise, precision, swirl, zoom
from squall.transforms.ops import broadcast
from squall.transforms.parameters import Coin, Integers, Length, Parameter, Pixels, Uniform, Weights
from squall.transforms.transform import Params, Transform

__all__ = [
    "Coin",
    "Integers",
    "Length",
    "Parameter",
    "Params",
    "Pixels",
    "Transform",
    "Uniform",
    "Weights",
    "broadcast",
    "get",
    "groups",
    "names",
]

_BUILT_IN = {
    transform.name: transform
    for group in (precision, jpeg, swirl, noise, fft, zoom, color, contrast, grey, denoise)
    for transform in group.TRANSFORMS
}


def names() -> list[str]:
    """The names of the 25 built-in transforms, group by group."""
    return list(_BUILT_IN)


def groups() -> dict[str, list[str]]:
    """The ten groups, each with the names of its transforms."""
    members: dict[str, list[str]] = {}
    for transform in _BUILT_IN.values():
        members.setdefault(transform.group, []).append(transform.name)
    return members


def get(name: str) -> Transform:
    """The built-in transform of that name."""
    if name not in _BUILT_IN:
        raise InputError(f"name={name!r} is not a transform; choose from {', '.join(_BUILT_IN)}")
    return _BUILT_IN[name]
