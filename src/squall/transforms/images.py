"""Turning the images that callers bring into the one form that the transforms work on."""

from collections.abc import Iterable, Iterator
from functools import partial
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from squall.core.errors import InputError
from squall.transforms.ops import clip, needs_gradient, with_gradient

# Gradient estimators probe a little outside [0, 1]. Anything farther out is a mistake, such as normalised images.
RANGE_SLACK = 0.1
CACHED_VALUES = 2**18
LARGE_BATCH_VALUES = 2**22


def prepare(images: Tensor) -> tuple[Tensor, torch.dtype]:
    """Contiguous float32 or float64 images in [0, 1], and the dtype that the result should have.

    The range is checked on the CPU only: elsewhere the check would make the host wait for the device.
    """
    if not isinstance(images, Tensor):
        raise InputError(f"images is a {type(images).__name__}; pass a float (N, C, H, W) tensor in [0, 1]")
    if images.ndim != 4 or images.shape[1] not in (1, 3) or 0 in images.shape[2:]:
        raise InputError(
            f"images has shape {tuple(images.shape)}; pass (N, C, H, W) with 1 or 3 channels "
            "(images[None] for one image, images.permute(0, 3, 1, 2) if the channels come last)"
        )
    if images.dtype == torch.uint8:
        images = images.float() / 255
    if not images.is_floating_point():
        raise InputError(f"images has dtype {images.dtype}; pass floats in [0, 1], or uint8")
    work = images.to(torch.promote_types(images.dtype, torch.float32)).contiguous()
    if images.dtype == torch.float16 and work.requires_grad:
        # Hues of nearly grey pixels and stretches of nearly flat images have slopes that float16 cannot hold.
        largest = torch.finfo(torch.float16).max
        work.register_hook(lambda grad: grad.clamp(-largest, largest))
    return (work if work.is_cpu and _within_unit_range(work) else clip(work)), images.dtype


def _within_unit_range(images: Tensor) -> bool:
    if not len(images):
        return True
    low, high = map(float, images.detach().aminmax())
    if not -RANGE_SLACK <= low <= high <= 1 + RANGE_SLACK:
        raise InputError(
            f"images range from {low:.3g} to {high:.3g}, outside [0, 1]; "
            "scale or clip them to [0, 1], and normalise after the transforms"
        )
    return low >= 0 and high <= 1


def chunk_length(images: Tensor) -> int:
    """How many images to transform at once: on a CPU, few enough for the intermediate values to stay in cache."""
    values = CACHED_VALUES * (torch.get_num_threads() if images.is_cpu else 64)
    return max(1, values // images.shape[1:].numel())


def deal(images: Tensor, length: int) -> Iterator[Tensor]:
    """Chunks of `length` images, all of which the caller must use. Their gradients go straight into one batch."""
    if not (_is_large(images) and needs_gradient(images)):
        yield from images.split(length)
        return
    plain, pending = images.detach(), list[Tensor]()

    def store(start: int, grad: Tensor) -> Tensor:
        if not pending:
            pending.append(_large_like(plain))
        pending[0][start : start + length] = grad
        return grad.new_zeros(())

    after_all = with_gradient(plain.new_zeros(()), lambda _: pending.pop(), images)
    for start in range(0, len(images), length):
        yield with_gradient(plain[start : start + length], partial(store, start), after_all)


def collect(finished: Iterable[tuple[int, Tensor]], like: Tensor) -> Tensor:
    """A batch shaped as `like`, from its images and their places in any order."""
    if not _is_large(like):
        return torch.stack([image for _, image in sorted(finished, key=itemgetter(0))])
    batch, tracked = _large_like(like), {}
    for place, image in finished:
        batch[place] = image.detach()
        if image.requires_grad:
            tracked[place] = image
    places = list(tracked)
    return with_gradient(batch, lambda grad: tuple(grad[place] for place in places), *tracked.values())


def _is_large(images: Tensor) -> bool:
    return images.is_cpu and images.numel() >= LARGE_BATCH_VALUES


def _large_like(images: Tensor) -> Tensor:
    """Fresh memory is slow to touch. NumPy asks for it in huge pages, and an image copied in at once frees its own."""
    return torch.from_numpy(np.empty_like(images.detach().numpy()))
