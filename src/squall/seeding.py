"""Separate, repeatable streams of draws that leave the host program's generators as they were."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(seed: int, *stream: object) -> int:
    """A 63-bit seed for the stream with this name, unrelated to that of any other name."""
    digest = hashlib.sha256("/".join(map(str, (seed, *stream))).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


@contextmanager
def seeded(seed: int, *stream: object) -> Iterator[None]:
    """Seed torch, NumPy and `random` for the block, as in `seeded(seed, "attack", chunk)`, and restore them after."""
    number = derive(seed, *stream)
    gpus = range(torch.accelerator.device_count()) if torch.accelerator.is_available() else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(gpus, device_type=str(torch.accelerator.current_accelerator() or "cuda")):
        # Without a GPU, `torch.manual_seed` would leave a seed queued for one that the host starts later.
        (torch.manual_seed if gpus else torch.default_generator.manual_seed)(number)
        np.random.seed(number % 2**32)
        random.seed(number)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
