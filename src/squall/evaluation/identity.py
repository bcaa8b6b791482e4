"""Digests of a model and its data, so that a folder is resumed, or two audits paired, only for the same ones."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from squall.attacks import Attack
from squall.core.errors import InputError
from squall.core.threats import Threat
from squall.core.validation import check_classes
from squall.data import Batches
from squall.runtime.calling import UserModel
from squall.runtime.identity import (
    Parts,
    describe,
    digest,
    image_digests,
    model_parts,
    module_parts,
    raw,
    weights_digest,
)


def model_digest(model: nn.Module) -> str:
    """One digest of the weights, layers, code and attributes."""
    return describe(model)


def parts(
    model: UserModel, images: Tensor, threat: Threat, attacks: Sequence[Attack], source: nn.Module | None
) -> Parts:
    """What tells this audit's model, threat and attacks from others with the same names and weights."""
    found: Parts = {"model": model_parts(model.module, partial(model, images))}
    found |= {"the threat's definition": digest(describe(threat) + describe(vars(threat)))}
    found |= {"the attacks' code": digest(describe(attacks))}
    return found if source is None else found | {"source": module_parts(source)}


@dataclass(frozen=True)
class Survey:
    """The number of images, the digest of them and their labels, that of their targets, and how many training saw."""

    count: int
    images: str
    targets: str | None
    seen: int | None


def survey(
    batches: Batches, size: int, classes: int, targeted: bool, reject: int | None, trained_on: Tensor | None
) -> Survey:
    """Read all the data once. A bad image or label shows here, before hours are spent."""
    if reject is not None and not (isinstance(reject, Integral) and 0 <= reject < classes and classes > 2):
        raise InputError(f"reject={reject!r} must be one of the model's {classes} outputs, beside two classes or more")
    count, pixels, labels, targets = 0, hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
    seen = 0
    known = None if trained_on is None else trained_on.sort().values
    for chunk in batches.chunks(size):
        check_classes(chunk.labels, classes, chunk.targets if targeted else None)
        if targeted and chunk.targets is None:
            raise InputError("a targeted audit needs a target for each image; give targets, or a `target` column")
        if reject is not None and (chunk.labels == reject).any():
            raise InputError(f"some images have the label {reject}, which reject says is no class; check that number")
        count += len(chunk.images)
        if known is not None:
            digests = image_digests(chunk.images)
            seen += int((known[torch.searchsorted(known, digests).clamp_max(len(known) - 1)] == digests).sum())
        pixels.update(raw(chunk.images.float()))
        labels.update(raw(chunk.labels))
        targets.update(b"" if chunk.targets is None else raw(chunk.targets))
    pixels.update(labels.digest())
    return Survey(
        count, pixels.hexdigest()[:16], targets.hexdigest()[:16] if targeted else None, None if known is None else seen
    )


def as_typed(attack: Attack) -> str:
    """The attack as it would be typed, in words that are the same in every process."""

    def text(value: Any) -> str:
        if isinstance(value, nn.Module):
            return f"<{type(value).__name__} {weights_digest(value)}>"
        return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)

    given = {field.name: getattr(attack, field.name) for field in fields(attack) if field.init}
    return f"{type(attack).__name__}({', '.join(f'{k}={text(v)}' for k, v in given.items() if v is not None)})"
