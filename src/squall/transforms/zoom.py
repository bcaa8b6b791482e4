"""The zoom group: cut part of the image away, and resize what is left to the full size."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from squall.transforms import fused, kernels
from squall.transforms.ops import mirrored, mix_channels, sample, upload
from squall.transforms.parameters import Pixels, random
from squall.transforms.transform import Params, Transform

LUMINANCE = np.array([[0.2125, 0.7154, 0.0721]])


def zoom(images: Tensor, crop: Tensor) -> Tensor:
    """Cut `crop` (top, bottom, left, right) pixels off the edges."""
    return _enlarge(images, *crop.numpy().T)


def seam_carve(images: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
    """Remove the `columns` vertical seams of least Sobel energy, then the `rows` horizontal ones."""
    n, _, height, width = images.shape
    across, down = columns.numpy().clip(max=width - 1), rows.numpy().clip(max=height - 1)
    images = _carve(images, 3, across, np.full(n, height))
    images = _carve(images, 2, down, width - across)
    nothing = np.zeros_like(down)
    return _enlarge(images, nothing, down, nothing, across)


def _enlarge(images: Tensor, top: np.ndarray, bottom: np.ndarray, left: np.ndarray, right: np.ndarray) -> Tensor:
    """Resize the region inside the margins bilinearly. At least one pixel of each axis stays."""

    def positions(before: np.ndarray, after: np.ndarray, length: int) -> Tensor:
        start = np.minimum(before, length - 1)[:, None]
        kept = np.maximum(length - start - after[:, None], 1)
        return upload(start + mirrored((np.arange(length) + 0.5) * kept / length - 0.5, kept), images)

    height, width = images.shape[2:]
    return sample(images, positions(left, right, width)[:, None], positions(top, bottom, height)[:, :, None])


def _carve(images: Tensor, axis: int, counts: np.ndarray, heights: np.ndarray) -> Tensor:
    """Remove `counts` pixels from the first `heights` lines along `axis`. The last pixel fills each line up again.

    That filling is what lets the second pass treat the carved edge as the edge of the image.
    """
    if not counts.any():
        return images
    energy = _sobel(images.detach()).transpose(axis - 1, 2).contiguous()
    if kernels.serve(images):
        kept = torch.from_numpy(kernels.load("seams").surviving_columns(energy.numpy(), counts, heights))
    elif fused.serve(images, _example):
        kept = fused.load("seams").surviving_columns(
            energy, *(upload(each, energy, torch.int32) for each in (counts, heights))
        )
    else:
        kept = _surviving_columns(energy, counts, heights)
    return images.gather(axis, kept.transpose(axis - 1, 2).contiguous()[:, None].expand_as(images))


def _example(images: Tensor) -> Tensor:
    return seam_carve(images, torch.tensor([5, 2]), torch.tensor([0, 3]))


def _sobel(images: Tensor) -> Tensor:
    """The `(N, H, W)` edge strength of the luminance, up to a constant factor."""
    grey = mix_channels(LUMINANCE, images) if images.shape[1] == 3 else images
    grey = F.pad(grey, (1, 1, 1, 1), mode="replicate")[:, 0]
    across, down = grey[:, :, 2:] - grey[:, :, :-2], grey[:, 2:] - grey[:, :-2]
    across = (across[:, 2:] + across[:, :-2]).add_(across[:, 1:-1], alpha=2)
    down = (down[:, :, 2:] + down[:, :, :-2]).add_(down[:, :, 1:-1], alpha=2)
    return across.square_().addcmul_(down, down).sqrt_()


def _surviving_columns(energy: Tensor, counts: np.ndarray, heights: np.ndarray) -> Tensor:
    """For each place in the carved `(N, H, W)` images, the column that its pixel came from."""
    n, height, width = energy.shape
    places = torch.arange(width, device=energy.device)
    kept = places.expand(n, height, width)
    remaining = upload(width - counts, energy, torch.int64)[:, None, None]
    ignored = upload(np.arange(height) >= heights[:, None], energy, torch.bool)[:, :, None]
    worth = -energy  # Pooling finds maxima.
    for removed in range(counts.max()):
        seam = _best_seam(worth.gather(2, kept)[..., : width - removed], ignored)
        seam = seam.masked_fill(remaining >= width - removed, width)
        kept = kept.gather(2, (places + (places >= seam)).clamp_(max=width - 1))
    return kept.gather(2, torch.minimum(places, remaining - 1).expand_as(kept))


def _best_seam(worth: Tensor, ignored: Tensor) -> Tensor:
    """The `(N, H, 1)` columns of the connected top-to-bottom path of greatest worth, over the rows not `ignored`."""
    height = worth.shape[1]
    best, totals = torch.zeros_like(worth[:, :1]), []
    for row in worth.split(1, 1):
        totals.append(best + row)
        best = F.max_pool1d(totals[-1], 3, 1, 1)
    total = torch.cat(totals, 1)
    # links[:, i] leads from a column of row i + 1 to the seam's column in row i. An image's last row picks its best.
    links = F.max_pool1d(total, 3, 1, 1, return_indices=True)[1]
    last = F.pad(ignored[:, 1:], (0, 0, 0, 1), value=True)
    links = torch.where(last, total.argmax(2, keepdim=True), links)
    # Composing links over doubling distances follows them all in log(H) steps.
    reach = 1
    while reach < height:
        links = torch.cat([links[:, :-reach].gather(2, links[:, reach:]), links[:, -reach:]], 1)
        reach *= 2
    return links[:, :, :1]


def _sometimes_one_axis(params: Params) -> Params:
    """On a coin, carve along one axis only: columns in 20 cases of 41, as in the paper's code."""
    both, axis = torch.from_numpy(random(2, len(params["rows"])))
    return {
        "columns": params["columns"] * ((both < 0.5) | (axis < 20 / 41)),
        "rows": params["rows"] * ((both < 0.5) | (axis >= 20 / 41)),
    }


TRANSFORMS = [
    Transform("zoom", "zoom", zoom, {"crop": Pixels(10, 50, (4,), along="hhww")}),
    Transform(
        "seam_carve",
        "zoom",
        seam_carve,
        {"columns": Pixels(10, 50, along="w"), "rows": Pixels(10, 50, along="h")},
        couple=_sometimes_one_axis,
    ),
]
