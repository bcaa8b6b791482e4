"""A labelled set of images that stay on disk until they are read."""

import copy
import hashlib
import operator
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from squall.core.errors import InputError
from squall.core.validation import at_least
from squall.data.labels import Numbered
from squall.data.listing import Listing, encodable
from squall.data.pixels import channels_of, decode
from squall.data.resize import Resize
from squall.runtime.seeding import derive

THREADED_PIXELS = 96 * 96

Indices = Sequence[int] | Tensor | np.ndarray


class ImageSet(Dataset[tuple[Tensor, int]]):
    """Pairs of a float32 `(C, H, W)` image in [0, 1] and its class number. `open_data` makes one.

    Attributes:
        labels: The classes, int64 `(N,)`.
        targets: A class to aim at for each image, or None.
        names: A file name or a row for each image. A byte that is not UTF-8 is written as an escape.
        classes: The name of each class number, or None.
        mapping: From a label as the data writes it to its class number; empty when labels are used as they are.
        resize: What is done to each image as it is read, or None.
        eight_bit: False for float data that uint8 cannot hold exactly, which `load` reads and `read` refuses.
    """

    def __init__(self, listing: Listing, numbered: Numbered, resize: Resize | None = None) -> None:
        self.labels, self.targets = numbered.labels, numbered.targets
        self.classes, self.mapping = numbered.classes, numbered.mapping
        self.names = [encodable(name) for name in listing.names]
        self.resize = resize
        self.eight_bit = listing.eight_bit
        self._rows = np.arange(len(self.names))
        self._decoder = _Decoder(listing, resize)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<ImageSet of {len(self)} images in {len(self.labels.unique())} classes>"

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, int]]:
        """A DataLoader asks for a whole batch through this."""
        return list(zip(self.load(indices), self.labels[indices].tolist(), strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        """`(C, H, W)` of every image."""
        return self._decoder.shape

    def read(self, indices: Indices) -> Tensor:
        """These images as uint8 `(N, C, H, W)`."""
        if not self.eight_bit:
            raise InputError("these images are floats that uint8 would round; `load` reads them as they are")
        return self._decoder.read(self._rows[_positions(indices)])

    def load(self, indices: Indices) -> Tensor:
        """These images as float32 `(N, C, H, W)` in [0, 1]."""
        images = self._decoder.read(self._rows[_positions(indices)])
        return images / 255 if self.eight_bit else images

    def subset(self, indices: Indices) -> "ImageSet":
        """These images, in this order."""
        positions = _positions(indices)
        subset = copy.copy(self)
        subset._rows = self._rows[positions]
        subset.names = [self.names[position] for position in positions]
        subset.labels = self.labels[positions]
        subset.targets = None if self.targets is None else self.targets[positions]
        return subset

    def sample(self, limit: int | None, seed: int = 0) -> "ImageSet":
        """At most `limit` images, in the data's order.

        Each class gets its share to within one image, and every image has the same chance, so that accuracy on the
        sample is an unbiased estimate of accuracy on the whole.
        """
        if limit is None:
            return self
        at_least(1, limit=limit)
        if limit >= len(self):
            return self
        random = np.random.default_rng(derive(seed, "sample"))
        classes, members = np.unique(self.labels.numpy(), return_inverse=True)
        by_class = np.lexsort((random.random(len(self)), random.permutation(len(classes))[members]))
        evenly_spaced = (np.arange(limit) * len(self) + random.integers(len(self))) // limit
        return self.subset(np.sort(by_class[evenly_spaced]))

    def fingerprint(self) -> str:
        """A digest of the choice of images, their labels, the resize, and the files' sizes and dates or checksums."""
        stamp = self._decoder.listing.reader.stamp(np.sort(self._rows).tolist())
        targets = None if self.targets is None else self.targets.tolist()
        described = repr((self.names, self.labels.tolist(), targets, self.resize, stamp))
        return hashlib.sha256(described.encode()).hexdigest()[:16]


def _positions(indices: Indices) -> np.ndarray:
    positions = np.array(indices.tolist() if isinstance(indices, Tensor) else indices)
    if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise InputError(f"indices must be a sequence of whole numbers, not {indices!r:.60}")
    return positions.astype(np.int64)


class _Decoder:
    """Decodes rows to one shape. Subsets share it, so an image reads the same in each of them."""

    def __init__(self, listing: Listing, resize: Resize | None) -> None:
        self.listing, self.resize = listing, resize

    @cached_property
    def channels(self) -> int:
        if self.resize and self.resize.channels:
            return self.resize.channels
        names = self.listing.names
        found = map(channels_of, self.listing.reader.fetch(range(len(names))), names)
        return 3 if 3 in found else 1  # This stops at the first coloured image.

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (self.channels, *self.resize.size) if self.resize else next(self._decode([0])).shape

    def read(self, rows: np.ndarray) -> Tensor:
        images = np.empty((len(rows), *self.shape), np.uint8 if self.listing.eight_bit else np.float32)
        order = np.argsort(rows)
        for place, image in zip(order.tolist(), self._decode(rows[order].tolist()), strict=True):
            if image.shape != self.shape:
                first, other = self.listing.names[0], self.listing.names[rows[place]]
                raise InputError(
                    f"the images differ in size: {first} is {self.shape[1]} x {self.shape[2]} and {other} is "
                    f"{image.shape[1]} x {image.shape[2]}; give the model's input size with --size or a Resize"
                )
            images[place] = image
        return torch.from_numpy(images)

    def _decode(self, rows: list[int]) -> Iterator[np.ndarray]:
        one = partial(decode, resize=self.resize, channels=self.channels)
        stored, names = iter(self.listing.reader.fetch(rows)), (self.listing.names[row] for row in rows)
        threads = min(torch.get_num_threads(), len(rows))
        # Pillow frees the interpreter only while it decodes and resizes, which for small images is over at once.
        if threads <= 1 or self.shape[1] * self.shape[2] < THREADED_PIXELS:
            yield from map(one, stored, names)
            return
        with ThreadPoolExecutor(threads) as pool:
            while block := list(islice(stored, 16 * threads)):
                yield from pool.map(one, block, islice(names, len(block)))
