"""The color group: add a constant in another colour space."""

from collections.abc import Callable
from math import inf

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from squall.transforms.ops import (
    ROUNDING_TOLERANCE,
    broadcast,
    clip,
    elementwise,
    mix_channels,
    needs_gradient,
    upload,
    with_slope,
)
from squall.transforms.parameters import Uniform
from squall.transforms.transform import Transform

XYZ_FROM_RGB = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
RGB_FROM_XYZ = np.linalg.inv(XYZ_FROM_RGB)
D65_WHITE = np.array([0.95047, 1.0, 1.08883])
LUMA = np.array([0.299, 0.587, 0.114])
LUMA_AND_DIFFERENCES = np.array([LUMA, [0, 0, 1] - LUMA, [1, 0, 0] - LUMA])  # Y, B - Y and R - Y
YCBCR_FROM_RGB = LUMA_AND_DIFFERENCES / [[1], [1.772], [1.402]]
RGB_FROM_YUV = np.linalg.inv(LUMA_AND_DIFFERENCES * [[1], [0.492111], [0.877283]])


def hsv(images: Tensor, shift: Tensor) -> Tensor:
    """Shift hue, saturation and value, and clip each to [0, 1]. Grey has the hue of red."""
    red, green, blue = images.split(1, 1)
    # Which channel is the greater is a discrete choice; as a weight of 0 or 1 it is cheap to apply.
    backwards = (blue.detach() - green.detach()).gt_(0)
    greater, lesser = torch.lerp(green, blue, backwards), torch.lerp(blue, green, backwards)
    value = torch.lerp(red, greater, (greater.detach() - red.detach()).gt_(0))
    least = torch.lerp(red, lesser, (red.detach() - lesser.detach()).ge_(0))
    chroma = value - least
    # The hue lies 0 to 3 sixths of a turn from red: forwards, or backwards if blue exceeds green.
    sixths = ((value - red) + (greater - least) + (lesser - least)) / _at_least(chroma, ROUNDING_TOLERANCE)
    hue = torch.addcmul(backwards, 1 / 6 - backwards / 3, sixths) * chroma.detach().clone().gt_(ROUNDING_TOLERANCE)

    hue, saturation, value = clip(
        torch.cat([hue, chroma / _at_least(value, ROUNDING_TOLERANCE), value], 1) + broadcast(shift, images)
    ).split(1, 1)
    peaks, signs, offsets = upload(np.array([[3, 2, 4], [-1, 1, 1], [2, -1, -1]]), images)[:, :, None, None]
    lack = clip(torch.addcmul(offsets, signs, (6 * hue - peaks).abs()))
    return torch.addcmul(value, value * saturation, lack, value=-1)


def xyz(images: Tensor, shift: Tensor) -> Tensor:
    """Shift CIE XYZ, and clip it to [0, 1]."""
    shifted = mix_channels(XYZ_FROM_RGB, _linear_light(images)).add_(broadcast(shift, images))
    return _srgb(mix_channels(RGB_FROM_XYZ, clip(shifted)))


def lab(images: Tensor, shift: Tensor) -> Tensor:
    """Shift CIE L*a*b*, and clip the lightness to [0, 100]."""
    relative = mix_channels(XYZ_FROM_RGB / D65_WHITE[:, None], _linear_light(images))
    roots = _curve(relative, 0.008856, 7.787, 1 / 3)
    # L*, a* and b* are linear in these roots, so the shift can be made without forming them.
    lightness = (116 * roots[:, 1:2] - 16) / 100
    rise = (clip(lightness + broadcast(shift[:, 0] / 100, images)) - lightness) * (100 / 116)
    tint = shift[:, [1, 0, 2]] * shift.new_tensor([1 / 500, 0, -1 / 200])
    relative = _curve((roots + rise).add_(broadcast(tint, images)), 0.2068966, 1 / 7.787, 3)
    return _srgb(mix_channels(RGB_FROM_XYZ * D65_WHITE, relative))


def yuv(images: Tensor, shift: Tensor) -> Tensor:
    """Shift YUV, and clip the luma to [0, 1]."""
    luma = mix_channels(LUMA[None], images)
    rise = clip(luma + broadcast(shift[:, 0], images)) - luma
    tint = torch.from_numpy(shift.numpy()[:, 1:] @ RGB_FROM_YUV.T[1:])
    return (images + rise).add_(broadcast(tint, images))


def _linear_light(images: Tensor) -> Tensor:
    return _curve(images, 0.04045, 1 / 12.92, 2.4, gain=1.055**-2.4, bias=0.055)


def _srgb(light: Tensor) -> Tensor:
    return _curve(light, 0.0031308, 12.92, 1 / 2.4, gain=1.055).sub_(0.055)


def _curve(values: Tensor, knee: float, toe: float, exponent: float, gain: float = 1, bias: float = 0) -> Tensor:
    """`gain * (values + bias) ** exponent` above the knee, continued below it by a line of slope `toe`."""
    plain = values.detach() + bias if bias else values.detach()
    base = plain.clamp(min=knee + bias)
    # On a CPU `pow` is slow, but for small whole exponents.
    power = base**exponent if exponent == 3 else elementwise("log2", base).mul_(exponent).exp2_()
    below = plain - base
    result = torch.add(power if gain == 1 else power.mul_(gain), below, alpha=toe)
    if not needs_gradient(values):
        return result
    # One tensor of slopes is a third of what autograd would keep.
    return with_slope(result, power.div_(base).mul_(exponent).lerp_(plain.new_full((), toe), below.lt_(0)), values)


def _at_least(values: Tensor, least: float) -> Tensor:
    return F.hardtanh(values, least, inf)  # The same as `clamp`, with a much cheaper backward pass.


def _shift_transform(function: Callable[..., Tensor], *reach: float) -> Transform:
    shift = Uniform(tuple(-value for value in reach), reach, (3,))
    return Transform(function.__name__, "color", function, {"shift": shift}, needs_color=True)


TRANSFORMS = [
    _shift_transform(hsv, 0.05, 0.25, 0.25),
    _shift_transform(xyz, 0.05, 0.05, 0.05),
    _shift_transform(lab, 5, 2, 2),
    _shift_transform(yuv, 0.05, 0.02, 0.02),
]
