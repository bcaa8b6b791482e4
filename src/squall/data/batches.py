"""One stream of checked chunks over tensors, data sets and loaders."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, Subset, SubsetRandomSampler

from squall.core.errors import InputError
from squall.core.validation import as_images, as_labels, at_least
from squall.data.imageset import ImageSet
from squall.data.listing import LABEL_COLUMNS, encodable, find_column
from squall.data.pixels import pixels_of

IMAGE_KEYS = ("pixelvalues", "image", "images", "img", "x")
CHECKED_VALUES = 1 << 23

Pair = tuple[Tensor, Tensor]
"""Checked `(N, C, H, W)` images and `(N,)` labels."""


@dataclass(frozen=True)
class Chunk:
    """Float `(N, C, H, W)` images in [0, 1] with int64 `(N,)` labels. `start` is the position of the first."""

    number: int
    start: int
    images: Tensor
    labels: Tensor
    targets: Tensor | None


class Batches:
    """Labelled images in any form, read in chunks and in the same order each time.

    `count` is the number of images, or None for a stream.

    Args:
        images: A tensor or array `(N, C, H, W)` with `labels`; or a data set or loader, whose items are `(image,
            label)` or dicts with those keys. A loader that shuffles its data set is read in the data set's order.
        targets: A class to aim at for each image; by default those of an `ImageSet`.
    """

    def __init__(self, images: Any, labels: Any = None, targets: Any = None) -> None:
        self.count: int | None
        self._source, self._labels = images, labels
        self._order: Sequence[int] | None = None
        if isinstance(images, Tensor | np.ndarray):
            _check_whole(images)
            if labels is None:
                raise InputError("the images have no labels; give a class number for each")
            self._order = range(len(images))
            self._labels = as_labels(_tensor(labels), len(images))
        else:
            _check_data_set(images, labels)
            self._order = _random_access_order(images)
        self.count = None if self._order is None else len(self._order)
        if self.count == 0:
            raise InputError("there are no images: the data set is empty")
        if targets is None and isinstance(images, ImageSet):
            targets = images.targets
        if targets is not None:
            count = len(targets) if self.count is None and hasattr(targets, "__len__") else self.count
            targets = as_labels(_tensor(targets), count or 1, "targets")
        self._targets: Tensor | None = targets

    def described(self) -> tuple[list[str] | None, list[str] | None]:
        """The names of the classes and of the images, as far as a data set in torchvision's manner has them."""
        data: Any = self._source.dataset if isinstance(self._source, DataLoader) else self._source
        rows = self._order
        while isinstance(data, Subset):
            rows = rows and [int(data.indices[row]) for row in rows]
            data = data.dataset
        classes, samples = getattr(data, "classes", None), getattr(data, "samples", None)
        named = isinstance(classes, list) and all(isinstance(name, str) for name in classes)
        classes = (
            [*map(encodable, classes)] if classes and named and not getattr(data, "target_transform", None) else None
        )
        if not (rows and isinstance(samples, list) and hasattr(data, "class_to_idx") and hasattr(data, "root")):
            return classes, None
        return classes, [encodable(Path(os.path.relpath(samples[row][0], data.root)).as_posix()) for row in rows]

    def chunks(self, size: int, skip: Callable[[int], bool] = lambda number: False) -> Iterator[Chunk]:
        """Chunks of `size` images, but for the last. Those whose number is skipped go unread, except in a stream."""
        at_least(1, size=size)
        shape = None
        for number, (images, labels) in self._stream(size, skip) if self._order is None else self._seek(size, skip):
            shape = shape or images.shape[1:]
            _check_sizes([shape, images.shape[1:]])
            start = number * size
            targets = None if self._targets is None else self._targets[start : start + len(images)]
            yield Chunk(number, start, images, labels, targets)

    def _seek(self, size: int, skip: Callable[[int], bool]) -> Iterator[tuple[int, Pair]]:
        source, order = self._source, self._order or ()
        numbers, ahead = tee(number for number in range(-(-len(order) // size)) if not skip(number))
        wanted = (list(order[number * size : (number + 1) * size]) for number in ahead)
        pairs: Iterable[Pair]
        if isinstance(source, Tensor | np.ndarray):
            spans = (slice(rows[0], rows[-1] + 1) for rows in wanted)
            pairs = ((as_images(_tensor(source[span])), self._labels[span]) for span in spans)
        elif isinstance(source, ImageSet):
            pairs = ((source.load(rows), source.labels[rows]) for rows in wanted)
        elif isinstance(source, DataLoader):
            pairs = map(_pair, reloaded(source, wanted, torch.Generator()))
        else:
            pairs = (_joined([_pair(source[row]) for row in rows]) for rows in wanted)
        return zip(numbers, pairs, strict=True)

    def _stream(self, size: int, skip: Callable[[int], bool]) -> Iterator[tuple[int, Pair]]:
        seen = 0
        for number, pair in enumerate(_recut(map(_pair, self._source), size)):
            seen += len(pair[0])
            if self._targets is not None and seen > len(self._targets):
                raise InputError(f"there are more images than the {len(self._targets)} targets; give one for each")
            if not skip(number):
                yield number, pair
        if seen == 0:
            raise InputError("there are no images: the data set is empty, or can be read only once")
        if self._targets is not None:
            as_labels(self._targets, seen, "targets")


def _tensor(values: Any) -> Any:
    """Arrays are copied, since torch cannot wrap those that are read-only or flipped."""
    return np.array(values, order="C") if isinstance(values, np.ndarray) else values


def _check_whole(images: Tensor | np.ndarray) -> None:
    """Check all the images now, a block at a time, so that a fault in the last does not wait for its turn."""
    if images.ndim != 4 or 0 in images.shape:
        as_images(_tensor(images))
    step = max(1, CHECKED_VALUES // int(np.prod(images.shape[1:])))
    for start in range(0, len(images), step):
        as_images(_tensor(images[start : start + step]))


def _check_data_set(source: Any, labels: Any) -> None:
    if isinstance(source, str | Path):
        raise InputError(f"{source} is a path, not images; open it with squall.data.open_data")
    if isinstance(source, Iterator) and not isinstance(source, IterableDataset):
        raise InputError("a generator can be read only once; give a list, a Dataset or a DataLoader")
    if isinstance(source, Mapping) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise InputError(
            f"images must be a tensor (N, C, H, W), a Dataset or a DataLoader, not {type(source).__name__}"
        )
    if labels is not None:
        raise InputError(
            f"labels go with a tensor of images, not a {type(source).__name__}; "
            "stack the images into one tensor, or leave out the labels if the data set has its own"
        )


def _random_access_order(source: Any) -> Sequence[int] | None:
    """The indices of the images in the order of reading, or None where they can only be streamed."""
    if isinstance(source, DataLoader):
        # A subclass may do work of its own as it iterates, and another sampler may choose its own images.
        if type(source) is not DataLoader or source.batch_size is None:
            return None
        sampler: Any = source.sampler
        if type(sampler) is SubsetRandomSampler:
            return sorted(map(int, sampler.indices))
        shuffles = type(sampler) is RandomSampler and not sampler.replacement
        whole = (shuffles or type(sampler) is SequentialSampler) and len(sampler) == len(sampler.data_source)
        return range(len(sampler)) if whole else None
    if isinstance(source, IterableDataset) or not (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
        return None
    holds_batches = not isinstance(source, ImageSet) and len(source) and _fields(source[0])[0].ndim == 4
    return None if holds_batches else range(len(source))


def reloaded(loader: DataLoader, batches: Iterable[list[int]], generator: torch.Generator) -> DataLoader:
    """A loader with the same workers and collation that reads just these batches.

    The workers' seeds come from `generator`, and so take no draw from the global stream.
    """
    return DataLoader(
        loader.dataset,
        batch_sampler=batches,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=generator,
    )


def _fields(item: Any) -> tuple[Tensor | np.ndarray, Any]:
    """The image or images of a data set's item, and the label or labels."""
    image = label = None
    if isinstance(item, Mapping):
        image, label = (item.get(find_column(item, keys, "an item")) for keys in (IMAGE_KEYS, LABEL_COLUMNS))
    elif isinstance(item, tuple | list) and len(item) >= 2:
        image, label = item[:2]
    image = pixels_of(image) if isinstance(image, Image.Image) else image
    if not isinstance(image, Tensor | np.ndarray) or label is None:
        raise InputError(f"a data set's items must be (image, label), or dicts with those keys, not {item!r:.80}")
    return _tensor(image), _tensor(label)


def _pair(item: Any) -> Pair:
    images, labels = _fields(item)
    single = labels.ndim == 0 if isinstance(labels, Tensor | np.ndarray) else not isinstance(labels, list | tuple)
    if single:
        images, labels = images[None], [labels.item() if hasattr(labels, "item") else labels]
    images = as_images(images)
    return images, as_labels(labels, len(images))


def _check_sizes(shapes: Sequence[torch.Size]) -> None:
    if other := next((shape for shape in shapes if shape != shapes[0]), None):
        raise InputError(f"the images differ in shape, {tuple(shapes[0])} and {tuple(other)}; resize them to one")


def _joined(pairs: Sequence[Pair]) -> Pair:
    _check_sizes([images.shape[1:] for images, _ in pairs])
    return torch.cat([images for images, _ in pairs]), torch.cat([labels for _, labels in pairs])


def _recut(pairs: Iterable[Pair], size: int) -> Iterator[Pair]:
    """The same images in pieces of `size`."""
    held: list[Pair] = []
    count = 0
    for images, labels in pairs:
        while len(images):
            room = size - count
            held.append((images[:room].clone(), labels[:room].clone()))  # A stream may reuse its buffer.
            count += len(held[-1][0])
            images, labels = images[room:], labels[room:]
            if count == size:
                yield _joined(held)
                held, count = [], 0
    if held:
        yield _joined(held)
