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
    # Keeping the real part of the result averages each frequency's factor with that of its negative.
    # Doing so beforehand lets a real transform, of half the cost, do the work.
    signs, half = np.array([1, -1])[:, None, None, None], width // 2 + 1

    def passbands(count: int, length: int) -> np.ndarray:
        frequencies = signs * np.arange(count) % length
        return (frequencies < np.floor(length * share)) | (frequencies >= np.floor(length * (1 - share)))

    rows, mirror_rows = upload(passbands(height, height)[..., None], images)
    columns, mirror_columns = upload(passbands(half, width)[..., None, :] / 2, images)
    gains = upload(gain, images)[:, None]
    mirror_gains = torch.cat([gains[..., :1], gains[..., width - half + 1 :].flip(3)], 3)
    mirror_gains = mirror_gains.index_select(2, upload(-np.arange(height) % height, images, torch.int64))
    response = (gains[..., :half] * rows).mul_(columns).addcmul_(mirror_gains * mirror_rows, mirror_columns)
    return filter_frequencies(images, response)


def filter_frequencies(images: Tensor, response: Tensor) -> Tensor:
    """Multiply the spectrum by a real, even `response` of shape `(N, C, H, W // 2 + 1)`."""

    def filtered(values: Tensor) -> Tensor:
        return torch.fft.irfft2(torch.fft.rfft2(values).mul_(response), values.shape[2:])

    return with_gradient(filtered(images.detach()), filtered, images)  # Such a filter is its own transpose.


TRANSFORMS = [Transform("fft", "fft", fft, {"keep": Uniform(0, 0.95, (3,), limits=(0, 1)), "gain": Field(0.98, 1.02)})]
