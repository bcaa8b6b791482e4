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
from PIL import Image, ImageOps
from torch import Tensor

from squall.core.validation import as_images
from squall.data.resize import Resize

MOST_PIXELS = 100_000_000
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
    if image.getexif():
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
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


def _to_eight_bits(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips at 255, which turns a 16-bit image white.
    shares = as_images(np.asarray(image)[None, None] / (1 if image.mode == "F" else 65535))
    return Image.fromarray((shares[0, 0] * 255).round().byte().numpy())


@contextmanager
def _opened(stored: Path | bytes, name: str) -> Iterator[Image.Image]:
    """Open an image. Whatever goes wrong with it, here or in the block, becomes an error that names it."""
    try:
        # Pillow warns a little below the limit that is enforced here. Warning filters are shared by all threads.
        with _FILTERS, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(stored) if isinstance(stored, bytes) else stored)
        with image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        limit = f"{MOST_PIXELS // 10**6} megapixels"
        raise ValueError(f"the image {name} is over the limit of {limit}; shrink it or leave it out") from None
    except FileNotFoundError:
        raise ValueError(f"the image {name} does not exist; restore it or correct its path") from None
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        cause = "it is in no format that Pillow knows" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(f"the image {name} cannot be read ({cause}); replace it or leave it out") from None
