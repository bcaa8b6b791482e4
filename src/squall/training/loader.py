"""Batches on the model's device: held there whole if they fit, or else streamed, with the same result."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from squall.core.validation import check_classes
from squall.runtime.identity import digest, image_digests, raw
from squall.runtime.seeding import seeded
from squall.training.datasets import TrainingData

HELD_BYTES = 1 << 30
# Reading this many images twice shows an augmentation that does not repeat, even one that seldom acts.
REPEAT_IMAGES = 32


class Batch(NamedTuple):
    images: Tensor  # float32 (N, C, H, W) in [0, 1]
    labels: Tensor  # (N,)
    places: Tensor  # (N,), each image's place in its loader


class Loader:
    """Some `rows` of a data set, for a model with `outputs` classes."""

    def __init__(self, dataset: TrainingData, rows: Tensor, outputs: int, device: torch.device) -> None:
        self.dataset, self.rows, self.outputs, self.device = dataset, rows, outputs, device
        whole = dataset.whole(rows, HELD_BYTES) if len(rows) else None
        self.held = None if whole is None else [part.to(device) for part in whole]

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, order: Tensor, size: int) -> Iterator[Batch]:
        """The images at these places, `size` at a time."""
        if not len(order):
            return
        indices = order.to(self.device).split(size)
        if self.held:
            for index in indices:
                images, labels = (part[index] for part in self.held)
                yield Batch(images / 255 if images.dtype == torch.uint8 else images.float(), labels, index)
            return
        for index, (images, labels) in zip(indices, self.dataset.read(self.rows[order], size), strict=True):
            check_classes(labels, self.outputs)
            yield Batch(self.send(images.float()), self.send(labels), index)

    def send(self, tensor: Tensor) -> Tensor:
        """From pinned memory a copy does not wait for the GPU, so the next batch is read while this one trains."""
        pin = self.device.type == "cuda" and tensor.is_cpu
        return (tensor.pin_memory() if pin else tensor).to(self.device, non_blocking=pin)


@dataclass(frozen=True)
class DataDigests:
    """Of a run's data, whatever its format or place: the digests of all its `images` and `labels`, and one an image.

    `images` is None for a data set whose augmentation no seed fixes.
    """

    images: str | None
    labels: str
    trained_on: Tensor

    @classmethod
    def of(cls, training: Loader, validation: Loader, size: int) -> "DataDigests":
        def read(loader: Loader, count: int) -> tuple[Tensor, Tensor]:
            with seeded(0, "identity"):  # a data set may augment at random
                found = [(image_digests(b.images), b.labels.cpu()) for b in loader.batches(torch.arange(count), size)]
            empty = torch.empty(0, dtype=torch.long)
            return torch.cat([empty, *(digests for digests, _ in found)]), torch.cat(
                [empty, *(labels for _, labels in found)]
            )

        few = min(len(training), REPEAT_IMAGES)
        repeats = torch.equal(read(training, few)[0], read(training, few)[0])
        (trained_on, labels), (held_out, held_labels) = (read(loader, len(loader)) for loader in (training, validation))
        return cls(
            digest(raw(trained_on) + raw(held_out)) if repeats else None,
            digest(raw(labels) + raw(held_labels)),
            trained_on,
        )


def split(count: int, validation: float, limit: int | None, seed: int) -> tuple[Tensor, Tensor]:
    """Random rows to train on, at most `limit`, and others to hold out, the share `validation` of the two together."""
    held = max(1, round(count * validation)) if validation else 0
    training = count - held
    if limit is not None and limit < training:
        training, held = limit, min(held, max(1, round(limit * validation / (1 - validation))))
    with seeded(seed, "split"):
        order = torch.randperm(count)
    return order[held : held + training].sort().values, order[:held].sort().values


def augment(images: Tensor, shift: float, flip: bool) -> Tensor:
    """Each image moved by up to `shift` of its side, with black coming in, and mirrored half the time if `flip`."""
    count, _, height, width = images.shape
    device = images.device
    if flip:
        images = torch.where(torch.rand(count, 1, 1, 1, device=device) < 0.5, images.flip(3), images)
    if not (margin := round(shift * min(height, width))):
        return images
    top, left = torch.randint(2 * margin + 1, (2, count), device=device)
    windows = F.pad(images, (margin,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(count, device=device), :, top, left].contiguous()
