"""The resize and centre crop that bring an image to a model's input size."""

import math
from dataclasses import dataclass

from PIL import Image

from squall.core.errors import InputError
from squall.core.validation import at_least, one_of

INTERPOLATIONS = [method.name.lower() for method in Image.Resampling]
MOST_PIXELS = 100_000_000
LONGEST_SIDE = 4096  # One such image takes 200 MB as floats, and an attack holds dozens of copies.
MOST_ELONGATION = 1000  # All of an image is scaled, though the crop keeps only this small a share of it.


@dataclass(frozen=True)
class Resize:
    """Scale an image until it covers `size / crop`, then keep the central `size`.

    `Resize(**dataclasses.asdict(resize))` gives it back, also by way of JSON.

    Attributes:
        size: The height and width of the result, each at most 4,096.
        crop: The share of the scaled image's side that is kept, in (0, 1].
        interpolation: The name of a Pillow filter, such as "bilinear" or "bicubic".
        channels: 1 for grey, 3 for RGB, or None to keep what the data has.
        squash: Scale each side on its own, and so give up the aspect ratio.
        round_down: Round an odd margin down, as transformers does, and not to even, as torchvision and timm do.
    """

    size: tuple[int, int]
    crop: float = 1.0
    interpolation: str = "bilinear"
    channels: int | None = None
    squash: bool = False
    round_down: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.size, tuple | list) or len(self.size) != 2:
            raise InputError(f"size={self.size!r} must be a height and a width, such as (224, 224)")
        at_least(1, height=self.size[0], width=self.size[1])
        object.__setattr__(self, "size", tuple(map(int, self.size)))
        if max(self.size) > LONGEST_SIDE:
            raise InputError(
                f"size={self.size} is over the limit of {LONGEST_SIDE:,} pixels a side; give a smaller one"
            )
        if not 0 < self.crop <= 1:
            raise InputError(f"crop={self.crop!r} must be a share above 0 and at most 1, such as 0.875")
        one_of(INTERPOLATIONS, interpolation=self.interpolation)
        one_of((None, 1, 3), channels=self.channels)

    def scaled(self, height: int, width: int) -> tuple[int, int]:
        """The height and width of such an image before the crop."""
        tall, wide = (math.floor(side / self.crop) for side in self.size)
        if self.squash:
            return tall, wide
        if tall == wide:  # torchvision truncates the longer side here, and timm rounds it below.
            shorter = min(height, width)
            return tall * height // shorter, wide * width // shorter
        shrink = min(height / tall, width / wide)
        return round(height / shrink), round(width / shrink)

    def apply(self, image: Image.Image) -> Image.Image:
        """`image` at `size`, in the mode that it came in."""
        height, width = self.scaled(image.height, image.width)
        shape = f"{image.height:,} x {image.width:,} pixels"
        if not self.squash and max(image.size) > MOST_ELONGATION * min(image.size):
            raise InputError(f"{shape} is over the resize's limit of {MOST_ELONGATION:,} to 1")
        if height * width > MOST_PIXELS:
            raise InputError(f"resizing {shape} would pass the limit of {MOST_PIXELS // 10**6} megapixels")
        whole = math.floor if self.round_down else round
        top, left = whole((height - self.size[0]) / 2), whole((width - self.size[1]) / 2)
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        return image.crop((left, top, left + self.size[1], top + self.size[0]))
