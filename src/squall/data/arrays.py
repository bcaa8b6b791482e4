"""Reading NumPy's .npz, without pickles and without holding the images in memory."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from squall.core.errors import InputError
from squall.core.validation import as_images
from squall.data.listing import LABEL_COLUMNS, TARGET_COLUMNS, Listing, find_column
from squall.data.splits import choose_split, rows_of_split, split_cells, split_columns, split_in, words

IMAGE_ARRAYS = ("images", "image", "imgs", "x", "data")
BLOCK_VALUES = 1 << 22


@dataclass(frozen=True)
class Array:
    """Reads `(N, C, H, W)` pixels."""

    images: np.ndarray
    checksum: int
    eight_bit: bool

    def fetch(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        for row in rows:
            image = self.images[row]
            if image.dtype != np.uint8:
                image = image.astype(np.float32).clip(0, 1)
                image = (image * 255).round().astype(np.uint8) if self.eight_bit else image
            yield image

    def stamp(self, rows: Sequence[int]) -> object:
        return self.checksum


def read_npz(path: Path, split: str) -> Listing:
    """The arrays `images` and `labels` (or `x` and `y`), with `targets` and `classes` if there are any."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _listing(archive, split)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is not a whole .npz file ({error}); write it again with numpy.savez") from None


def _listing(archive: zipfile.ZipFile, split: str) -> Listing:
    path = archive.filename
    keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    ours = _arrays_of_split(keys, split, path)
    image_key, label_key, target_key = (
        ours.get(find_column(ours, accepted, path) or "") for accepted in (IMAGE_ARRAYS, LABEL_COLUMNS, TARGET_COLUMNS)
    )
    if not image_key or not label_key:
        raise InputError(f"{path} holds {', '.join(keys) or 'no arrays'}; it needs the arrays `images` and `labels`")
    images = _channels_first(_mapped(archive, image_key), f"`{image_key}` in {path}")

    def column(key: str) -> list:
        values = _mapped(archive, key)
        if values.shape not in ((len(images),), (len(images), 1)):
            raise InputError(f"`{key}` in {path} has shape {values.shape}; give one class for each of the images")
        return (values.astype(str) if values.dtype.kind == "S" else values).ravel().tolist()

    reader = Array(images, archive.getinfo(f"{image_key}.npy").CRC, _fits_eight_bits(images))
    classes = _mapped(archive, "classes").astype(str).ravel().tolist() if "classes" in keys else None
    names = [f"row {row}" for row in range(len(images))]
    targets = column(target_key) if target_key else None
    listing = Listing(reader, names, column(label_key), targets, classes, reader.eight_bit)
    marks = {key: column(key) for key in split_columns(ours) if _mapped(archive, key).size == len(images)}
    if parts := split_cells(marks, path):
        return listing.take(rows_of_split(parts, listing.labels, split, path, names.__getitem__))
    return listing


def _arrays_of_split(keys: list[str], split: str, source: object) -> dict[str, str]:
    """The keys of one split's arrays, by their names without the split: {"x": "x_test", "y": "y_test"}."""
    marks = split_columns(keys)
    if not (named := [key for key in keys if split_in(key) and key not in marks]):
        return {key: key for key in keys}
    parts: dict[str, dict[str, str]] = {}
    for key in named:
        found = words(key)
        ends = [(found[:cut], found[cut:]) for cut in range(1, len(found))]
        for array, part in [*ends, *(pair[::-1] for pair in ends)]:
            if "".join(array) in (*IMAGE_ARRAYS, *LABEL_COLUMNS, *TARGET_COLUMNS) and split_in("_".join(part)):
                parts.setdefault("_".join(part), {})["".join(array)] = key

    def labelled(part: str) -> bool:
        return all(parts[part].keys() & set(accepted) for accepted in (IMAGE_ARRAYS, LABEL_COLUMNS))

    if not parts:
        raise InputError(f"{source} marks splits in {', '.join(named)}; save arrays such as `x_test` and `y_test`")
    return parts[choose_split(parts, split, source, labelled)]


def _mapped(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    """An array of the archive, unpacked into a nameless temporary file and mapped. `numpy.load` maps only .npy."""
    with archive.open(f"{key}.npy") as member, tempfile.TemporaryFile() as spill:
        read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(member)
        if dtype.hasobject:
            raise InputError(
                f"`{key}` in {archive.filename} is a pickle of Python objects, which Squall does not load; "
                "save an array of numbers or strings"
            )
        if 0 in shape:
            raise InputError(f"`{key}` in {archive.filename} is empty: its shape is {shape}")
        shutil.copyfileobj(member, spill)
        spill.flush()
        return np.asarray(np.memmap(spill, dtype, "r", shape=shape, order="F" if fortran else "C"))


def _channels_first(images: np.ndarray, name: str) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4 and images.shape[1] in (1, 3):
        return images
    if images.ndim == 4 and images.shape[3] in (1, 3):
        return images.transpose(0, 3, 1, 2)
    raise InputError(f"{name} has shape {images.shape}; give (N, H, W), (N, C, H, W) or (N, H, W, C), with C 1 or 3")


def _fits_eight_bits(images: np.ndarray) -> bool:
    """Whether every value is one of uint8's levels. Refuses values outside [0, 1]."""
    if images.dtype == np.uint8:
        return True
    if images.dtype.kind != "f":
        raise InputError(f"images have type {images.dtype}; save floats in [0, 1] or uint8")
    step = max(1, BLOCK_VALUES // images[0].size)
    worst = 0.0
    for start in range(0, len(images), step):
        levels = as_images(images[start : start + step].astype(np.float32)) * 255
        worst = max(worst, float((levels - levels.round()).abs().max()))
    return worst < 1e-4
