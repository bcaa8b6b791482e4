"""The noise group: six kinds of pixel noise, each a fixed function of the image and its seed."""

from math import sqrt

import numpy as np
import torch
from torch import Tensor

from squall.transforms import kernels
from squall.transforms.ops import by_case, elementwise, sort_rows, straight_through, upload
from squall.transforms.parameters import Coin, Integers, Seed
from squall.transforms.transform import Transform

GAUSSIAN, POISSON, SALT, PEPPER, SALT_AND_PEPPER, SPECKLE = range(6)
DEVIATION = 0.1
SPOILED_SHARE = 0.05
HASH_FACTORS = 0x21F0AAAD, 0x735A2D97
RARE_RATE, MOST_RARE_EVENTS = 3.0, 12


def noise(images: Tensor, kind: Tensor, per_channel: Tensor, seed: Tensor) -> Tensor:
    """Add noise of the given kind. `per_channel` matters to Poisson noise only, whose strength depends on the image."""
    return by_case(_add_noise, kind, images, per_channel, seed)


def _add_noise(kind: int, images: Tensor, per_channel: Tensor, seed: Tensor) -> Tensor:
    draws = _uniform(seed, images)
    if kind == GAUSSIAN:
        return torch.add(images, _normal(draws), alpha=DEVIATION)
    if kind == SPECKLE:
        return images * _normal(draws).mul_(DEVIATION).add_(1)
    if kind == POISSON:
        photons = by_case(_photons, per_channel, images.detach())
        return straight_through(_poisson(images.detach() * photons, draws).div_(photons), images)
    # The draws nearest to either end spoil their pixels, and their sign tells salt from pepper.
    spoiled = draws.abs().gt_(1 - SPOILED_SHARE)
    shade = draws.gt_(0) if kind == SALT_AND_PEPPER else images.new_full((), kind == SALT)
    return torch.lerp(images, shade, spoiled)


def _uniform(seed: Tensor, images: Tensor) -> Tensor:
    """Numbers in (-1, 1), shaped like the images: a hash of each value's position and its image's seed.

    Unlike a generator, a hash serves a whole batch of seeds at once, and gives the same noise on every device.
    """
    mixed = seed.numpy().astype(np.uint64) + np.uint64(1)
    for _ in range(2):  # Seeds that are close together get unrelated keys.
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    keys = mixed.view(np.int32).reshape(-1, 2)
    if kernels.serve(images):
        draws = images.new_empty(images.shape)
        kernels.load("draws").fill_uniform(draws.flatten(1).numpy(), keys, HASH_FACTORS)
        return draws

    stride, start = upload(keys, images, torch.int32).split(1, 1)
    bits = torch.arange(images.shape[1:].numel(), dtype=torch.int32, device=images.device) * (stride | 1)
    bits += start
    for shift, factor in zip((16, 15), HASH_FACTORS, strict=True):
        bits ^= (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)
        bits *= factor
    bits >>= 8  # The top 24 bits are the best mixed, and fit a float32.
    return bits.to(images.dtype).add_(0.5).mul_(2**-23).view_as(images)


def _normal(draws: Tensor) -> Tensor:
    """The standard normal quantiles of `draws` in (-1, 1)."""
    if not kernels.serve(draws):
        return draws.erfinv().mul_(sqrt(2))
    values = elementwise("log2", (1 - draws).mul_(1 + draws))
    kernels.load("draws").to_normal(values.view(-1).numpy(), draws.view(-1).numpy())
    return values


def _photons(per_channel: bool, images: Tensor) -> Tensor:
    """The count that stands for white: the number of distinct values, rounded up to a power of two."""
    ordered = sort_rows(images.flatten(2 if per_channel else 1))
    distinct = ordered.diff().sign_().sum(-1) + 1
    return distinct.log2().ceil().exp2().view(len(images), -1, 1, 1).expand(-1, images.shape[1], 1, 1)


def _poisson(rate: Tensor, draws: Tensor) -> Tensor:
    """The Poisson quantiles of `draws` in (-1, 1): term by term for rare events, else by a normal expansion."""
    normal, root = _normal(draws), rate.clamp(min=1).sqrt_()
    square = normal.square().add_(2)
    spread = root.addcdiv_(square, root, value=-1 / 72)
    counts = torch.add(rate, square, alpha=1 / 6).addcmul_(normal, spread).floor_().clamp_(min=0)
    if kernels.serve(rate):
        arrays = (part.flatten(1).numpy() for part in (counts, rate, draws))
        kernels.load("draws").count_rare_events(*arrays, RARE_RATE, MOST_RARE_EVENTS)
        return counts

    left, term, exact = (draws + 1) / 2 * rate.clamp(max=RARE_RATE).exp(), torch.ones_like(rate), torch.zeros_like(rate)
    for count in range(1, MOST_RARE_EVENTS + 1):
        left -= term
        exact += left > 0
        term *= rate / count
    return torch.where(rate < RARE_RATE, exact, counts)


TRANSFORMS = [
    Transform("noise", "noise", noise, {"kind": Integers(0, 5, limits=(0, 5)), "per_channel": Coin(), "seed": Seed()})
]
