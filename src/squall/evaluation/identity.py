"""Digests of a model and its data, so that a folder is resumed, or two audits paired, only for the same ones."""

import hashlib
import re
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from squall.attacks import Attack
from squall.core.validation import check_classes
from squall.data import Batches
from squall.runtime.calling import Model
from squall.runtime.seeding import seeded


def raw(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def model_digest(model: nn.Module) -> str:
    digest = hashlib.sha256(re.sub(r" at 0x\w+", "", repr(model)).encode())
    for tensor in (*model.parameters(), *model.buffers()):
        digest.update(raw(tensor))
    return digest.hexdigest()[:16]


def behaviour(model: Model, images: Tensor) -> list[float] | None:
    """Some logits under a fixed seed, which show a change to the model's code; None if a seed does not fix them."""
    answers = []
    for _ in range(3):
        with seeded(0), torch.no_grad():
            answers.append(model(images)[:, :16].nan_to_num(0.0, 0.0, 0.0).flatten().tolist())
    return answers[0] if answers.count(answers[0]) == len(answers) else None


def tensor_digest(tensor: Tensor) -> str:
    return hashlib.sha256(raw(tensor)).hexdigest()[:16]


@dataclass(frozen=True)
class Survey:
    """The number of images, the digest of them and their labels, and that of their targets."""

    count: int
    images: str
    targets: str | None


def survey(batches: Batches, size: int, classes: int, targeted: bool, reject: int | None) -> Survey:
    """Read all the data once. A bad image or label shows here, before hours are spent."""
    if reject is not None and not (isinstance(reject, Integral) and 0 <= reject < classes and classes > 2):
        raise ValueError(f"reject={reject!r} must be one of the model's {classes} outputs, beside two classes or more")
    count, pixels, labels, targets = 0, hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
    for chunk in batches.chunks(size):
        check_classes(chunk.labels, classes, chunk.targets if targeted else None)
        if targeted and chunk.targets is None:
            raise ValueError("a targeted audit needs a target for each image; give targets, or a `target` column")
        if reject is not None and (chunk.labels == reject).any():
            raise ValueError(f"some images have the label {reject}, which reject says is no class; check that number")
        count += len(chunk.images)
        pixels.update(raw(chunk.images.float()))
        labels.update(raw(chunk.labels))
        targets.update(b"" if chunk.targets is None else raw(chunk.targets))
    pixels.update(labels.digest())
    return Survey(count, pixels.hexdigest()[:16], targets.hexdigest()[:16] if targeted else None)


def describe(attack: Attack) -> str:
    """The attack as it would be typed, in words that are the same in every process."""

    def text(value: Any) -> str:
        if isinstance(value, nn.Module):
            return f"<{type(value).__name__} {model_digest(value)}>"
        return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)

    given = {field.name: getattr(attack, field.name) for field in fields(attack) if field.init}
    return f"{type(attack).__name__}({', '.join(f'{k}={text(v)}' for k, v in given.items() if v is not None)})"
