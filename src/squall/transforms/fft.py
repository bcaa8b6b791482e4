"""The fft group: a filter that drops high frequencies and jitters the rest."""

import numpy as np
import torch
from torch import Tensor

from squall.transforms.ops import upload, with_gradient
from squall.transforms.parameters import Field, Uniform
from squall.transforms.transform import Transform


def fft(images: Tensor, keep: Tensor, gain: Tensor) -> Tensor:
    """Zero the frequencies between `keep` and `1 - keep` of each axis, and multiply the others by `gain`."""
    channels, height, width = images.shape[1:]
    share = keep.numpy()[:, :channels, None].astype(float)
    half = width // 2 + 1

    def passband(frequencies: np.ndarray, length: int) -> Tensor:
        return upload(
            (frequencies < np.floor(length * share)) | (frequencies >= np.floor(length * (1 - share))), images
        )

    # Keeping the real part of the result averages each frequency's factor with that of its negative.
    # Doing so beforehand lets a real transform, of half the cost, do the work.
    rows, columns = np.arange(height), np.arange(half)
    gains = upload(gain, images)[:, None]
    opposite = gains.flip(2, 3).roll((1, 1), (2, 3))
    response = gains[..., :half] * passband(rows, height)[..., None] * (passband(columns, width)[:, :, None] / 2)
    opposite = opposite[..., :half] * passband(-rows % height, height)[..., None]
    return filter_frequencies(images, response.addcmul_(opposite, passband(-columns % width, width)[:, :, None] / 2))


def filter_frequencies(images: Tensor, response: Tensor) -> Tensor:
    """Multiply the spectrum by a real, even `response` of shape `(N, C, H, W // 2 + 1)`."""

    def filtered(values: Tensor) -> Tensor:
        return torch.fft.irfft2(torch.fft.rfft2(values).mul_(response), values.shape[2:])

    return with_gradient(filtered(images.detach()), filtered, images)  # Such a filter is its own transpose.


TRANSFORMS = [Transform("fft", "fft", fft, {"keep": Uniform(0, 0.95, (3,), limits=(0, 1)), "gain": Field(0.98, 1.02)})]
