"""Gaussian blur."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from squall.transforms.fft import filter_frequencies
from squall.transforms.ops import ROUNDING_TOLERANCE, upload


def gaussian_blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Blur each channel by a Gaussian that is cut off at four `sigma`, with the edge pixels repeated outwards."""
    channels, height, width = images.shape[1:]
    deviation = np.maximum(sigma.numpy()[:, :channels, None].astype(float), ROUNDING_TOLERANCE)
    reach = np.floor(4 * deviation + 0.5)
    margin = int(reach.max())
    places = np.arange(-margin, margin + 1)
    taps = np.exp(-0.5 * (places / deviation) ** 2) * (abs(places) <= reach)
    taps /= taps.sum(2, keepdims=True)

    def response(length: int, frequencies: int) -> Tensor:
        return upload(taps @ np.cos(np.outer(places, np.arange(frequencies) * (2 * np.pi / length))), images)

    # In the spectrum every channel can have a kernel of its own width at one cost. Round lengths transform fastest.
    tall, wide = (_round_length(length + 2 * margin) for length in (height, width))
    padded = F.pad(images, (margin, wide - width - margin, margin, tall - height - margin), mode="replicate")
    blurred = filter_frequencies(padded, response(tall, tall)[..., None] * response(wide, wide // 2 + 1)[:, :, None])
    return blurred[..., margin : margin + height, margin : margin + width]


def _round_length(least: int) -> int:
    """The next length that is 4 to 8 times a power of two."""
    unit = 2 ** max(least.bit_length() - 3, 0)
    return -(-least // unit) * unit
