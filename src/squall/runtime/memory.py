"""How many images to take at a time, and going on with fewer when memory runs out."""

from collections.abc import Callable

import torch
from torch import Tensor

from squall.core.errors import InputError

# Where main memory runs out the kernel ends the process, and no halving can help. This much for activations keeps a
# whole audit under 4 GB. It does not follow the machine, so that a seed gives one result.
HOST_LIMIT = 1_250_000_000


def batch_size(images: Tensor) -> int:
    """How many images of this size keep their device busy within modest memory."""
    pixels = 1 << (17 if images.device.type == "cpu" else 21)
    return min(max(pixels // (images.shape[-2] * images.shape[-1]), 8), 1024)


def activation_limit(device: torch.device) -> int:
    """The bytes that a forward pass may keep for its backward pass."""
    return torch.cuda.get_device_properties(device).total_memory // 2 if device.type == "cuda" else HOST_LIMIT


def out_of_memory(error: Exception) -> bool:
    """Only CUDA has an exception of its own for this."""
    in_words = any(words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (isinstance(error, RuntimeError) and in_words)


class MicroBatches:
    """Works through a batch in micro-batches, which halve for good each time that memory runs out."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map[T](self, job: Callable[[slice], T], count: int) -> list[T]:
        results, start = [], 0
        while start < count:
            result, start = self.next(job, start, count)
            results.append(result)
        return results

    def next[T](self, job: Callable[[slice], T], start: int, count: int) -> tuple[T, int]:
        """The result for the largest micro-batch from `start` that fits, and where it ends."""
        while True:
            end = min(start + self.size, count)
            try:
                return job(slice(start, end)), end
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                if end - start == 1:
                    raise InputError(
                        "one image does not fit in memory; use a smaller size or another device"
                    ) from error
                self.size = (end - start) // 2
