"""Training data in any form, read in whatever order an epoch asks for."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from squall.core.errors import InputError
from squall.core.validation import as_images, as_labels
from squall.data import Batches, ImageSet, Resize, open_data
from squall.data.batches import reloaded
from squall.data.labels import Numbered
from squall.data.listing import IMAGE_SUFFIXES, Files, Listing, is_system_file
from squall.runtime.seeding import derive, seeded

Pairs = Iterator[tuple[Tensor, Tensor]]
BLOCK = 256


class TrainingData(ABC):
    """`count` labelled images. `labels` is None where only reading every image would tell them."""

    count: int
    labels: Tensor | None = None
    classes: list[str] | None = None
    resize: Resize | None = None

    @abstractmethod
    def read(self, rows: Tensor, size: int) -> Pairs:
        """These rows in batches of `size`: checked float images in [0, 1], and labels."""

    def whole(self, rows: Tensor, room: int) -> tuple[Tensor, Tensor] | None:
        """These rows as two tensors, if the images never change and take at most `room` bytes. They may be uint8."""
        return None

    def fingerprint(self) -> str:
        """The digest by which release 0.1.0 knew a run's data. Only the folders that it wrote are checked by it."""
        digest = hashlib.sha256(str(self.count).encode() if self.labels is None else self.labels.numpy().tobytes())
        with seeded(0, "fingerprint"):  # a data set may augment at random
            for pair in self.read(torch.arange(0, self.count, -(-self.count // 64)), 8):
                digest.update(b"".join(part.cpu().numpy().tobytes() for part in pair))
        return digest.hexdigest()[:16]

    def class_count(self) -> int:
        if self.classes:
            return len(self.classes)
        if self.labels is not None:
            return int(self.labels.max()) + 1
        return max(int(labels.max()) for _, labels in self.read(torch.arange(self.count), BLOCK)) + 1


class ArrayData(TrainingData):
    """A tensor, or an array that may be mapped from a file larger than memory."""

    labels: Tensor

    def __init__(self, images: Tensor | np.ndarray, labels: Any) -> None:
        Batches(images, labels)  # checks them all now
        self.images, self.count, self.labels = images, len(images), as_labels(labels, len(images)).cpu()

    def take(self, rows: Tensor) -> Tensor:
        return torch.as_tensor(self.images[rows.numpy()]).detach()

    def read(self, rows: Tensor, size: int) -> Pairs:
        return ((as_images(self.take(part)), self.labels[part]) for part in rows.split(size))

    def whole(self, rows: Tensor, room: int) -> tuple[Tensor, Tensor] | None:
        if len(rows) * self.images[0].nbytes > room:
            return None
        images = self.take(rows)
        return images if images.dtype == torch.uint8 else as_images(images), self.labels[rows]


class FileData(TrainingData):
    labels: Tensor

    def __init__(self, images: ImageSet) -> None:
        self.images, self.count, self.labels = images, len(images), images.labels
        self.classes, self.resize = images.classes, images.resize

    def read(self, rows: Tensor, size: int) -> Pairs:
        return ((self.images.load(part), self.labels[part]) for part in rows.split(size))

    def whole(self, rows: Tensor, room: int) -> tuple[Tensor, Tensor] | None:
        read, depth = (self.images.read, 1) if self.images.eight_bit else (self.images.load, 4)
        return (read(rows), self.labels[rows]) if len(rows) * np.prod(self.images.shape) * depth <= room else None

    def fingerprint(self) -> str:
        return self.images.fingerprint()


class DatasetData(TrainingData):
    """A torch Dataset, read afresh each epoch since it may augment. A loader lends its workers and its collation."""

    def __init__(self, data: Any) -> None:
        self.loader: DataLoader | None = data if isinstance(data, DataLoader) else None
        self.dataset = data if self.loader is None else data.dataset
        count = Batches(data).count
        if count is None or count != len(self.dataset):
            raise InputError(
                f"training shuffles the data itself, so it cannot take this {type(data).__name__}; give a Dataset with"
                " a length and single images as items, or a plain DataLoader over all of one"
            )
        self.count = count

    def read(self, rows: Tensor, size: int) -> Pairs:
        data: Any = Subset(self.dataset, rows.tolist())
        if self.loader is not None:
            generator = torch.Generator().manual_seed(derive(torch.initial_seed(), "workers"))  # follows the epoch's
            data = reloaded(self.loader, [part.tolist() for part in rows.split(size)], generator)
        return ((chunk.images, chunk.labels) for chunk in Batches(data).chunks(size))


def open_training_data(data: Any, resize: Resize | None, classes: list[str] | None, labelled: bool) -> TrainingData:
    """`resize` and `classes` apply to a path. Where labels are not needed, bare images get the label 0."""
    if isinstance(data, str | Path):
        loose = None if labelled else loose_images(Path(data).expanduser(), resize)
        return FileData(loose or open_data(data, "train", resize=resize, classes=classes if labelled else None))
    if isinstance(data, ImageSet):
        return FileData(data)
    if isinstance(data, Tensor | np.ndarray):
        if labelled:
            raise InputError("the images have no labels; give data=(images, labels)")
        return ArrayData(data, torch.zeros(len(data), dtype=torch.long))
    if isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], Tensor | np.ndarray):
        return ArrayData(*data)
    return DatasetData(data)


def loose_images(folder: Path, resize: Resize | None) -> ImageSet | None:
    """The images that lie directly in `folder`, if any do."""
    files = (
        file for file in folder.glob("*") if file.suffix.lower() in IMAGE_SUFFIXES and not is_system_file(file.name)
    )
    if not (names := sorted(file.name for file in files)):
        return None
    zeros = torch.zeros(len(names), dtype=torch.long)
    return ImageSet(
        Listing(Files(folder.absolute(), names), names, zeros.tolist()), Numbered(zeros, None, None, {}), resize
    )
