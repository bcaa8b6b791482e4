"""Checks at the public entry points. Each refusal names the value and the cure."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from squall.core.errors import InputError

RANGE_TOLERANCE = 1e-3


def at_least(least: int, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Integral) or int(value) < least:
            raise InputError(f"{name}={value!r} must be a whole number, at least {least}")


def at_most(most: int, **values: int) -> None:
    for name, value in values.items():
        if value > most:
            raise InputError(f"{name}={value} is over the limit of {most:,}; choose a smaller one")


def positive(**values: float | None) -> None:
    """None passes, as it asks for a default."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and 0 < value < np.inf):
            raise InputError(f"{name}={value!r} must be a number above 0")


def one_of(choices: Collection[Any], **values: object) -> None:
    for name, value in values.items():
        if value not in choices:
            raise InputError(f"{name}={value!r} is unknown; choose from {', '.join(map(str, choices))}")


def as_images(images: Any) -> Tensor:
    """`images` as a detached float32 `(N, C, H, W)` tensor in [0, 1]. `uint8` is scaled; float64 keeps its type."""
    if not isinstance(images, Tensor | np.ndarray):
        raise InputError(f"images must be a tensor of shape (N, C, H, W), not {type(images).__name__}")
    images = torch.as_tensor(images).detach()
    shape = tuple(images.shape)
    if images.ndim != 4:
        raise InputError(f"images have shape {shape}, not (N, C, H, W); add a missing axis with unsqueeze")
    if images.numel() == 0:
        raise InputError(f"there are no images: the shape is {shape}")
    if shape[1] > 4 and shape[3] in (1, 3, 4):
        raise InputError(f"images have shape {shape}, with channels last; use images.permute(0, 3, 1, 2)")
    if images.dtype == torch.uint8:
        return images / 255
    if not images.is_floating_point():
        raise InputError(f"images have type {images.dtype}; give floats in [0, 1] or uint8")
    images = images.to(torch.promote_types(images.dtype, torch.float32))
    low, high = (float(end) for end in images.aminmax())
    if not -RANGE_TOLERANCE <= low <= high <= 1 + RANGE_TOLERANCE:
        cure = "divide them by 255" if low >= 0 else "move the normalisation inside the model"
        cure = cure if np.isfinite([low, high]).all() else "remove the NaN or infinite pixels"
        raise InputError(f"images range from {low:.3g} to {high:.3g}, outside [0, 1]; {cure}")
    return images if low >= 0 and high <= 1 else images.clamp(0, 1)


def as_labels(labels: Any, count: int, name: str = "labels") -> Tensor:
    """`labels` as an int64 `(count,)` tensor."""
    try:
        labels = torch.as_tensor(labels).detach()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be class numbers, one an image, not {labels!r:.60}") from None
    if labels.shape != (count,):
        raise InputError(f"{name} have shape {tuple(labels.shape)}; {count} images need shape ({count},)")
    wrong = (labels != labels.long()) | (labels < 0)
    if wrong.any():
        raise InputError(f"{name} hold {labels[wrong][0].item():g}; classes are whole numbers counted from 0")
    return labels.long()


def check_classes(labels: Tensor, classes: int, targets: Tensor | None = None) -> None:
    """Refuse a label or target for which the model has no output."""
    for name, given in (("label", labels), ("target", targets)):
        if given is not None and (top := int(given.max())) >= classes:
            from_one = top == classes and given.min() >= 1
            cure = "they seem to be counted from 1, so subtract 1" if from_one else "check that they are this model's"
            raise InputError(f"{name} {top} is out of range for a model with {classes} classes, counted from 0; {cure}")
