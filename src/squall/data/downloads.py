"""The CIFAR and MNIST folders that torchvision has downloaded, through its own readers."""

import zlib
from pathlib import Path

import numpy as np

from squall.core.errors import InputError
from squall.data.arrays import Array
from squall.data.listing import Listing

# The folder that each of torchvision's classes fills, below its `root`.
FOLDERS = {
    "CIFAR10": "cifar-10-batches-py",
    "CIFAR100": "cifar-100-python",
    "MNIST": "MNIST/raw",
    "FashionMNIST": "FashionMNIST/raw",
    "KMNIST": "KMNIST/raw",
}


def find_download(folder: Path) -> tuple[str, Path] | None:
    """The data set and its root, if `folder` is that root or lies on the way down from it."""
    found = [
        (name, root)
        for name, place in FOLDERS.items()
        for root in (folder, *folder.parents[:2])
        if (root / place).is_dir() and (root / place).is_relative_to(folder)
    ]
    if len(found) > 1:
        raise InputError(
            f"{folder} holds several data sets; give {' or '.join(str(folder / FOLDERS[n]) for n, _ in found)}"
        )
    return next(iter(found), None)


def read_download(name: str, root: Path, split: str) -> Listing:
    """CIFAR's files are pickles, which torchvision opens only if they have the published checksums."""
    from torchvision import datasets

    try:
        data = getattr(datasets, name)(root, train=split == "train")
    except (RuntimeError, ValueError, AssertionError):
        raise InputError(
            f"{root / FOLDERS[name]} is not a whole copy of {name}; remove it and download it again"
        ) from None
    pixels = np.ascontiguousarray(data.data)
    images = pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)
    names, labels = [f"row {row}" for row in range(len(images))], np.asarray(data.targets).tolist()
    return Listing(
        Array(images, zlib.crc32(pixels.data), True), names, labels, classes=None if name == "MNIST" else data.classes
    )
