"""A differentiable stand-in for an opaque step, fitted to what went into it and what came out."""

from math import isqrt

import torch
import torch.nn.functional as F
from torch import Tensor

# A fit needs no more pixels or images than these for its few dozen coefficients.
SAMPLE_PIXELS, SAMPLE_IMAGES = 8192, 4
# The side of a fitted filter. It spans the 3 x 3 and 5 x 5 filters that defences use, and JPEG's chroma blur.
FILTER_SIDE = 5
# A tensor with at most this many channels is taken to be an image.
IMAGE_CHANNELS = 4
# A richer fit must leave less than this share of the plainer one's error, or it only fits noise.
BETTER = 0.8
# A filter copies pixels if this share of its output is found nearby. Other filters get there on flat parts alone.
COPIED = 0.99
# Keeps the normal equations solvable on flat images, as a share of the pixels' variance.
RIDGE = 1e-4


def imitation(value: Tensor, source: Tensor) -> Tensor:
    """A function of `source` that is close to `value`, up to a constant: a multiple, a ReLU, or a filter."""
    value, source = value.detach().float(), source.float()
    error, best = scaled(value, source)
    if error < RIDGE:
        return best
    is_image = value.ndim == 4 and value.shape[1] <= IMAGE_CHANNELS and min(value.shape[2:]) >= FILTER_SIDE
    if is_image and (ranked := selected(value, source)) is not None:
        return ranked
    other_error, other = filtered(value, source) if is_image else scaled(value, source.relu())
    return other if other_error < BETTER * error else best


def scaled(value: Tensor, source: Tensor) -> tuple[float, Tensor]:
    """The share of `value`'s variance that a multiple of each channel of `source` leaves unexplained, and that."""
    axes = (0, 2, 3) if value.ndim == 4 else tuple(range(value.ndim))
    x, y = (t.detach() - t.detach().mean(axes, keepdim=True) for t in (source, value))
    slope = ((x * y).sum(axes, keepdim=True) / x.square().sum(axes, keepdim=True)).nan_to_num(1.0, 1.0, 1.0)
    return float(((y - slope * x).square().sum() / y.square().sum()).nan_to_num(0.0)), slope * source


def sample_stride(images: Tensor) -> int:
    """Between the pixels that a fit looks at. It is odd, so as to meet every place in a codec's blocks."""
    return isqrt(images[0, 0].numel() // SAMPLE_PIXELS) | 1


def selected(value: Tensor, source: Tensor) -> Tensor | None:
    """For a median or another filter that copies each pixel from a neighbour: the mean of the neighbours it may be."""
    for side in range(3, FILTER_SIDE + 1, 2):
        same, _ = matches(value[:SAMPLE_IMAGES], source[:SAMPLE_IMAGES].detach(), side, sample_stride(value))
        if same.any(-1).float().mean() > COPIED:
            same, neighbours = matches(value, source, side)
            return (neighbours * same).sum(-1) / same.sum(-1).clamp_min(1)
    return None


def matches(value: Tensor, source: Tensor, side: int, stride: int = 1) -> tuple[Tensor, Tensor]:
    """Which of each pixel's neighbours in `source` have its `value` on 256 levels, and those neighbours."""
    neighbours = F.pad(source, (side // 2,) * 4, "replicate").unfold(2, side, stride).unfold(3, side, stride).flatten(4)
    gaps = (neighbours.detach() - value[:, :, ::stride, ::stride, None]).abs()
    return (gaps < 1 / 255) & (gaps == gaps.amin(-1, keepdim=True)), neighbours


def filtered(value: Tensor, source: Tensor) -> tuple[float, Tensor]:
    """Likewise for the convolution of `source` that least squares finds."""
    count, channels, height, width = value.shape
    padded = F.pad(source, (FILTER_SIDE // 2,) * 4, "replicate")
    some, stride = slice(None, None, max(1, count * height * width // SAMPLE_PIXELS)), sample_stride(value)
    patches = F.unfold(padded.detach()[some], FILTER_SIDE, stride=stride).transpose(1, 2).flatten(0, 1)
    pixels = value[some, :, ::stride, ::stride].flatten(2).transpose(1, 2).flatten(0, 1)
    x, y = patches - patches.mean(0), pixels - pixels.mean(0)
    gram = x.T @ x
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-12)
    weights = torch.linalg.solve(gram, x.T @ y)
    error = float((y - x @ weights).square().sum() / y.square().sum())
    return error, F.conv2d(padded, weights.T.reshape(channels, channels, FILTER_SIDE, FILTER_SIDE))
