"""Decoding an image into the pixels that a viewer shows."""

import io
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from squall.core.errors import InputError
from squall.core.validation import as_images
from squall.data.resize import MOST_PIXELS, Resize

UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What Pillow raises for a file, or a block of EXIF, that is not as its format says.
MALFORMED = (OSError, SyntaxError, ValueError, TypeError, IndexError, EOFError, struct.error)
JPEG_START, EXIF_START = b"\xff\xd8\xff", b"Exif\0\0"
_FILTERS = threading.Lock()

Stored = Path | bytes | np.ndarray
"""An image as its source holds it: a file, a file's content, or `(C, H, W)` pixels as uint8 or floats in [0, 1]."""


def read_image(path: str | Path, resize: Resize | None = None) -> Tensor:
    """The image in a file as uint8 `(C, H, W)`: upright, on white where transparent, and grey (C = 1) or RGB."""
    return torch.tensor(decode(Path(path), str(path), resize, resize.channels if resize else None))


def decode(stored: Stored, name: str, resize: Resize | None, channels: int | None) -> np.ndarray:
    """`(C, H, W)` pixels, uint8 unless they were stored as floats. `name` is for error messages."""
    if not isinstance(stored, np.ndarray):
        with _opened(stored, name) as image:
            return pixels_of(image, resize, channels)
    if resize is None or (resize.size == stored.shape[1:] and resize.crop == 1 and channels == len(stored)):
        return stored
    with _naming(name):
        return _resized(stored, resize, channels)


def _resized(stored: np.ndarray, resize: Resize, channels: int | None) -> np.ndarray:
    planes = [Image.fromarray(plane) for plane in stored]
    if stored.dtype == np.uint8:
        return pixels_of(Image.merge({1: "L", 3: "RGB"}[len(planes)], planes), resize, channels)
    # Pillow holds floats only one channel at a time.
    resized = np.stack([np.asarray(resize.apply(plane)) for plane in planes]).clip(0, 1)
    if channels == len(resized):
        return resized
    if channels == 3:
        return resized.repeat(3, 0)
    return np.tensordot(np.array([[0.299, 0.587, 0.114]], np.float32), resized, 1).clip(0, 1)


def pixels_of(image: Image.Image, resize: Resize | None = None, channels: int | None = None) -> np.ndarray:
    """uint8 `(C, H, W)` pixels of a Pillow image."""
    mode = "L" if (channels or _channels(image)) == 1 else "RGB"
    turn = _turn(image)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if turn is not None:
        image = image.transpose(turn)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != mode:
        image = image.convert(mode)
    pixels = np.asarray(resize.apply(image) if resize else image)
    return pixels[None] if mode == "L" else pixels.transpose(2, 0, 1)


def channels_of(stored: Stored, name: str) -> int:
    """1 for a grey image and 3 for a coloured one, read from the header alone."""
    if isinstance(stored, np.ndarray):
        return len(stored)
    with _opened(stored, name) as image:
        return _channels(image)


def _channels(image: Image.Image) -> int:
    return 1 if image.mode.startswith(("1", "L", "I", "F")) and image.mode != "LAB" else 3


def _turn(image: Image.Image) -> Image.Transpose | None:
    """What sets the image upright. Pillow's `exif_transpose` also rewrites the other tags, and fails on a bad one."""
    image.load()  # This turns a TIFF, and takes its tag away.
    try:
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except MALFORMED:
        return None


def _to_eight_bits(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips at 255, which turns a 16-bit image white.
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "F":
        white = 1
    elif (bits := tags.get(ExifTags.Base.BitsPerSample, [16 if image.format or image.mode != "I" else 32])[0]) < 32:
        white = 2**bits - 1
    else:  # No camera has 32 bits. Such a file is an array of 8-bit or 16-bit levels, saved in a wider type.
        white = 255 if values.max() <= 255 else 65535
    if image.mode != "F" and not 0 <= values.min() <= values.max() <= white:
        raise InputError(f"its values run from {values.min()} to {values.max()}, outside 0 to {white}")
    shares = as_images(values[None, None] / white)[0, 0]
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # 0 is white, which Pillow heeds only up to 8 bits.
        shares = 1 - shares
    return Image.fromarray((shares * 255).round().byte().numpy())


@contextmanager
def _opened(stored: Path | bytes, name: str) -> Iterator[Image.Image]:
    with _naming(name):
        # Pillow warns a little below the limit that is enforced here. Warning filters are shared by all threads.
        with _FILTERS, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = _open(stored)
        with image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image


def _open(stored: Path | bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(stored) if isinstance(stored, bytes) else stored)
    except Image.UnidentifiedImageError:
        content = stored if isinstance(stored, bytes) else stored.read_bytes()
        if not content.startswith(JPEG_START) or EXIF_START not in content:
            raise
    # Pillow looks for a JPEG's resolution in its EXIF, and gives up on the whole file if that tag is cut short.
    # So it opens the file with the block renamed, and gets the block afterwards for the orientation.
    renamed = EXIF_START.lower()
    image = Image.open(io.BytesIO(content.replace(EXIF_START, renamed, 1)))
    blocks = (block for _, block in getattr(image, "applist", ()) if block.startswith(renamed))
    image.info["exif"] = next(blocks, b"").removeprefix(renamed)
    return image


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Whatever goes wrong with an image in the block becomes an error that names it."""
    try:
        yield
    except Image.DecompressionBombError:
        limit = f"{MOST_PIXELS // 10**6} megapixels"
        raise InputError(f"the image {name} is over the limit of {limit}; shrink it or leave it out") from None
    except FileNotFoundError:
        raise InputError(f"the image {name} does not exist; restore it or correct its path") from None
    except MALFORMED as error:
        cause = "it is in no format that Pillow knows" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"the image {name} cannot be read ({cause}); replace it or leave it out") from None
