"""The swirl group: a rotation that fades with the distance from its centre."""

from math import inf, log

import torch
from torch import Tensor

from squall.transforms.ops import ROUNDING_TOLERANCE, elementwise, sample, upload
from squall.transforms.parameters import Pixels, Uniform
from squall.transforms.transform import Transform


def swirl(images: Tensor, strength: Tensor, center: Tensor, radius: Tensor) -> Tensor:
    """Turn by `strength` radians at `center` (column, row), and by about a thousandth of that at `radius`."""
    height, width = images.shape[2:]
    column, row = upload(center, images)[:, :, None, None].unbind(1)
    across = torch.arange(width, device=images.device) - column
    down = torch.arange(height, device=images.device)[:, None] - row
    decay = upload(-5 / log(2) ** 2 / radius.clamp(min=ROUNDING_TOLERANCE), images)[:, None, None]
    # The clamp keeps the far field clear of subnormal numbers, which are slow.
    angle = (across.square() + down.square()).sqrt_().mul_(decay).clamp_(min=-30).exp2_()
    angle *= upload(strength, images)[:, None, None]
    cos, sin = elementwise("cos", angle), elementwise("sin", angle)
    columns = torch.addcmul(column, across, cos).addcmul_(down, sin, value=-1)
    rows = torch.addcmul(row, across, sin).addcmul_(down, cos)
    return sample(images, columns, rows)


TRANSFORMS = [
    Transform(
        "swirl",
        "swirl",
        swirl,
        {
            "strength": Uniform(0.01, 2),
            "center": Pixels(1, 256, (2,), along="wh", limits=(-inf, inf)),
            "radius": Pixels(10, 200, least=(4, 8)),
        },
    )
]
