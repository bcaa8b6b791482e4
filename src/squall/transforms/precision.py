"""The precision group: fewer levels a channel."""

from math import inf

from torch import Tensor

from squall.transforms.ops import broadcast, round_
from squall.transforms.parameters import Integers
from squall.transforms.transform import Transform


def color_precision(images: Tensor, levels: Tensor) -> Tensor:
    """Round each channel to multiples of `1 / levels`."""
    steps = broadcast(levels, images)
    return round_(images * steps).div_(steps)


TRANSFORMS = [
    Transform(
        "color_precision", "precision", color_precision, {"levels": Integers(8, 200, (3,), tied=True, limits=(1, inf))}
    )
]
