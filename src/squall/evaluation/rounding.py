"""Rounding adversarial images to the 256 levels of a PNG file, within the threat."""

import torch
from torch import Tensor

from squall.core.errors import InputError
from squall.core.threats import ROUNDING, Threat, per_image

LEVELS = 255
# From rounding toward the clean image to rounding to the nearest level. Each image takes the last that is allowed.
LIFTS = (0.001, 0.1, 0.2, 0.3, 0.4, 0.5)


def eight_bit(points: Tensor, images: Tensor, threat: Threat) -> Tensor:
    origin = (images * LEVELS).round()
    if (origin / LEVELS - images).abs().max() > ROUNDING:
        raise InputError("PNG export needs 8-bit images, and these have finer values; round them, or do without it")
    offset, result = points * LEVELS - origin, origin / LEVELS
    for lift in LIFTS:
        rounded = (origin + offset.sign() * (offset.abs() + lift).floor()) / LEVELS
        result = torch.where(per_image(threat.contains(rounded, images)), rounded, result)
    return result
