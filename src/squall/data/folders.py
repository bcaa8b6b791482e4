"""Reading a folder of class folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from squall.data.listing import SPLIT_NAMES, Files, Listing, choose_split, is_system_file

# HEIC and JPEG XL are listed so that, without a Pillow plugin, they are refused by name and not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga", ".avif", ".heic", ".heif", ".jxl"),
)


def read_folders(root: Path, split: str) -> Listing:
    """Every image below each class folder of `root`, or of its folder for `split`, in order of name."""
    # A `train` folder that holds images itself is a class, as among `bus` and `car`.
    splits = {
        folder.name.lower(): folder
        for folder in _folders(root)
        if folder.name.lower() in SPLIT_NAMES and _folders(folder) and not any(map(_is_image, _entries(folder)))
    }
    chosen = choose_split(splits, split, root)
    top = splits[chosen] if chosen else root
    names = [name for folder in _folders(top) for name in _images_below(folder, folder.name)]
    labels = [name.partition("/")[0] for name in names]
    if all(label.lower() in SPLIT_NAMES for label in labels):
        raise ValueError(
            f"{top} holds no class folders with images; put each image in a folder named after its class, "
            "or list the images in a CSV with the columns `file` and `label`"
        )
    if len(set(labels)) == 1 and all(name.count("/") > 1 for name in names):
        raise ValueError(f"{top} holds just one folder, with more folders inside; did you mean {top / labels[0]}?")
    return Listing(Files(top, names), names, labels)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not is_system_file(entry.name)), key=lambda entry: entry.name)


def _folders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(IMAGE_SUFFIXES) and not entry.is_dir()


def _images_below(folder: Path, prefix: str) -> Iterator[str]:
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _images_below(Path(entry), f"{prefix}/{entry.name}")
        elif _is_image(entry):
            yield f"{prefix}/{entry.name}"
