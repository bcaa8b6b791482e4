"""The contrast group: remap the levels by the image's own histogram.

In the backward pass of the two equalisers the histograms, and the range that they span, are held fixed.
"""

from math import inf

import numpy as np
import torch
from torch import Tensor

from squall.transforms import kernels
from squall.transforms.ops import (
    ROUNDING_TOLERANCE,
    by_case,
    mirrored,
    per_plane,
    pick_ranks,
    sort_rows,
    upload,
    with_gradient,
)
from squall.transforms.parameters import Coin, Integers, Pixels, Uniform
from squall.transforms.transform import Transform

TILE_BINS = 256
WHITE = 2**16 - 1  # scikit-image's CLAHE rounds to 16 bits, then stretches to 14-bit levels, 65 to a bin.
FINE_LEVELS = 2**14
LEVELS_PER_BIN = 1 + FINE_LEVELS // TILE_BINS
REFILL_ROUNDS = 16


def equalize(images: Tensor, bins: Tensor) -> Tensor:
    """Map each channel through its cumulative histogram of `bins` bins, interpolated between their centres."""
    values = images.detach().flatten(2)
    count = upload(bins, images)[:, None, None]
    low, span = _extent(values)
    flat = span < ROUNDING_TOLERANCE  # A flat channel sits in the middle of a range of 1.
    scale = count / span.masked_fill(flat, 1)
    position = (values - (low - flat / 2)).mul_(scale)

    # The nudge sends 8-bit levels that lie on the edge of a bin upwards, whichever way they were rounded.
    index = (position + 1e-4).clamp_(max=count - 1).long()
    histogram = values.new_zeros(*values.shape[:2], int(bins.max()) + 1)
    histogram.scatter_add_(2, index, values.new_ones(()).expand_as(values))
    table = histogram.cumsum(2) / values.shape[2]
    # Segment i runs from the centre of bin i - 1 to that of bin i. The first and the last are level.
    starts = torch.cat([table[..., :1], table[..., :-1]], 2)
    segment = position.add_(0.5).long()
    rise = (table - starts).gather(2, segment)
    result = starts.gather(2, segment).addcmul_(rise, position.frac_())
    return with_gradient(result.view_as(images), lambda grad: grad * (rise * scale).view_as(grad), images)


def clahe(images: Tensor, per_channel: Tensor, kernel: Tensor, limit: Tensor) -> Tensor:
    """Contrast-limited equalisation in tiles of `kernel` pixels: of each channel, or of the value in HSV."""
    return by_case(_clahe, per_channel | (images.shape[1] == 1), images, kernel, limit)


def stretch(images: Tensor, per_channel: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Send the quantiles `low` and `high`, of each channel or of the whole image, to 0 and 1."""
    return by_case(_stretch, per_channel, images, torch.stack([low, high], 2))


def _stretch(per_channel: bool, images: Tensor, quantiles: Tensor) -> Tensor:
    sets = images if per_channel else images.flatten(1)[:, None]
    values = sets.flatten(2).flatten(0, 1)
    last = values.shape[1] - 1
    position = per_plane(quantiles, sets).astype(float) * last
    ranks = upload(np.concatenate([np.floor(position), np.ceil(position)], 1), images, torch.int64)
    below, above = pick_ranks(values, sort_rows(values), ranks).split(2, 1)
    black, white = torch.lerp(below, above, upload(position % 1, images)).split(1, 1)
    flat = white - black < ROUNDING_TOLERANCE
    scale = ~flat / (white - black).clamp(min=ROUNDING_TOLERANCE)
    return (values * scale).add_(black * (flat.to(scale.dtype) - scale)).view_as(images)


def _extent(values: Tensor) -> tuple[Tensor, Tensor]:
    """The least value along the last axis, and how far the greatest is above it."""
    low = values.amin(-1, keepdim=True)
    return low, values.amax(-1, keepdim=True) - low


def _normalized(planes: Tensor) -> tuple[Tensor, Tensor]:
    """`(P, H, W)` planes stretched to fill [0, 1], and the factor that it took. Flat planes stay as they are."""
    low, span = (part[:, None] for part in _extent(planes.flatten(1)))
    flat = span < ROUNDING_TOLERANCE
    scale = 1 / span.masked_fill(flat, 1)
    return (planes - low.masked_fill(flat, 0)).mul_(scale), scale


def _clahe(per_channel: bool, images: Tensor, kernel: Tensor, limit: Tensor) -> Tensor:
    if per_channel:
        return _equalize_tiles(images, kernel, limit)
    value = images.amax(1, keepdim=True)
    # A new value at the same hue and saturation scales all three channels. Black counts as grey.
    return (1 - (value - images) / value.clamp(min=ROUNDING_TOLERANCE)) * _equalize_tiles(value, kernel, limit)


def _equalize_tiles(images: Tensor, kernel: Tensor, limit: Tensor) -> Tensor:
    tile = per_plane(kernel, images)
    ceiling = np.maximum(per_plane(limit, images).astype(float) * tile.prod(1), 1).astype(np.int64)
    planes, scale_in = _normalized((images.detach().flatten(0, 1) * WHITE).round_().div_(WHITE))
    bins = planes.mul_(FINE_LEVELS - 1).add_(0.5).div_(LEVELS_PER_BIN).to(torch.uint8)
    tables = _tile_tables(bins, tile, ceiling)
    result, scale_out = _normalized(_blend_tables(tables, bins, tile).to(images.dtype))

    def pull_back(grad: Tensor) -> Tensor:
        edged = torch.cat([torch.zeros_like(tables[..., :1]), tables, tables[..., -1:]], -1)
        slope = _blend_tables(edged[..., 2:] - edged[..., :-2], bins, tile)
        return grad * (slope * (scale_in * scale_out * FINE_LEVELS / LEVELS_PER_BIN / 2)).view_as(grad)

    return with_gradient(result.view_as(images), pull_back, images)


def _tile_tables(bins: Tensor, tile: np.ndarray, ceiling: np.ndarray) -> Tensor:
    """The cumulative, clipped histograms of `(P, H, W)` bins: float32 `(P, tile rows, tile columns, 256)` in [0, 1].

    Tiles that reach over the edge see the mirrored image. Planes with larger tiles leave some tables unused.
    """
    counts = -(-np.array(bins.shape[1:]) // tile)
    shape = (len(bins), *counts.max(0).tolist(), TILE_BINS)
    if kernels.serve(bins):
        tables = np.zeros(shape, np.float32)
        kernels.load("tiles").fill_tables(tables, bins.numpy(), tile, ceiling)
        return torch.from_numpy(tables)

    covered = (counts * tile).max(0)
    owners, weight = [], torch.ones((), dtype=torch.int32, device=bins.device)
    for axis in (0, 1):
        places = np.arange(covered[axis])
        owner, view = places // tile[:, axis, None], (len(bins), -1, 1) if axis == 0 else (len(bins), 1, -1)
        bins = bins.index_select(axis + 1, upload(mirrored(places, bins.shape[axis + 1]), bins, torch.int64))
        owners.append(upload(owner.clip(max=shape[axis + 1] - 1), bins, torch.int64).view(view))
        weight = weight * upload(owner < counts[:, axis, None], weight).view(view)
    index = (owners[0] * shape[2] + owners[1]) * TILE_BINS + bins
    histograms = weight.new_zeros(shape).flatten(1).scatter_add_(1, index.flatten(1), weight.flatten(1)).view(shape)
    histograms = _clip_histograms(histograms, upload(ceiling, histograms).view(-1, 1, 1, 1))
    return (histograms.cumsum(3) / upload(tile.prod(1), bins, torch.float32).view(-1, 1, 1, 1)).clamp_(max=1)


def _clip_histograms(histograms: Tensor, ceiling: Tensor) -> Tensor:
    """Cut the bins at `ceiling` and deal the excess out: evenly at first, then one each to evenly spaced bins."""
    total = histograms.sum(-1, keepdim=True)
    histograms = histograms.minimum(ceiling)
    share = (total - histograms.sum(-1, keepdim=True)) // TILE_BINS
    histograms = histograms + share
    histograms = torch.where(histograms + share >= ceiling, ceiling, histograms)
    places = torch.arange(TILE_BINS, device=histograms.device)
    for first in range(REFILL_ROUNDS):  # Nearly every tile is done after three; asking would wait for the device.
        excess, room = total - histograms.sum(-1, keepdim=True), histograms < ceiling
        spacing = (room.sum(-1, keepdim=True) // excess.clamp(min=1)).clamp_(min=1)
        histograms += room & (excess > 0) & (places >= first) & ((places - first) % spacing == 0)
    return histograms


def _blend_tables(tables: Tensor, bins: Tensor, tile: np.ndarray) -> Tensor:
    """Look each pixel's bin up in the tables of the four nearest tiles, and blend them bilinearly."""
    if kernels.serve(bins):
        return torch.from_numpy(kernels.load("tiles").blend_tables(tables.numpy(), bins.numpy(), tile))

    def neighbours(axis: int) -> list[tuple[Tensor, Tensor]]:
        side, length = tile[:, axis, None], bins.shape[axis + 1]
        after, within = np.divmod(np.arange(length) + side // 2, side)
        return [
            (upload(owner.clip(0, (length - 1) // side), bins, torch.int64), upload(weight, tables))
            for owner, weight in ((after - 1, 1 - within / side), (after, within / side))
        ]

    result = tables.new_zeros(bins.shape)
    for row, row_weight in neighbours(0):
        for column, column_weight in neighbours(1):
            index = (row[:, :, None] * tables.shape[2] + column[:, None]) * TILE_BINS + bins
            found = tables.flatten(1).gather(1, index.flatten(1)).view_as(result)
            result.addcmul_(found, row_weight[:, :, None] * column_weight[:, None])
    return result


TRANSFORMS = [
    Transform("equalize", "contrast", equalize, {"bins": Integers(40, 256, limits=(1, inf))}),
    Transform(
        "clahe",
        "contrast",
        clahe,
        {
            "per_channel": Coin(),
            "kernel": Pixels(22, 37, (3, 2), along="hw", least=(8, 12), limits=(1, inf)),
            "limit": Uniform(0.01, 0.04, (3,), limits=(0, 1)),
        },
    ),
    Transform(
        "stretch",
        "contrast",
        stretch,
        {
            "per_channel": Coin(),
            "low": Uniform(0.01, 0.04, (3,), limits=(0, 1)),
            "high": Uniform(0.96, 0.99, (3,), limits=(0, 1)),
        },
    ),
]
