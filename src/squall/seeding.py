"""Separate, repeatable streams of draws that leave the host program's generators as they were."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch


def derive(seed: int, *stream: object) -> int:
    """A 63-bit seed for the stream with this name, unrelated to that of any other name."""
    digest = hashlib.sha256("/".join(map(str, (seed, *stream))).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


@contextmanager
def preserved() -> Iterator[None]:
    """Restore the generators of torch, NumPy and `random` after the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    mps_state = torch.mps.get_rng_state() if torch.mps.is_available() else None
    with torch.random.fork_rng(gpus(), device_type="cuda"):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            if mps_state is not None:
                torch.mps.set_rng_state(mps_state)


@contextmanager
def seeded(seed: int, *stream: object) -> Iterator[None]:
    """Seed torch, NumPy and `random` for the block, as in `seeded(seed, "attack", chunk)`, and restore them after."""
    number = derive(seed, *stream)
    if torch.cuda.is_available():
        torch.cuda.init()
    with preserved():
        torch.default_generator.manual_seed(number)
        for gpu in gpus():
            torch.cuda.default_generators[gpu].manual_seed(number)
        if torch.mps.is_available():
            torch.mps.manual_seed(number)
        np.random.seed(number % 2**32)
        random.seed(number)
        yield


def fresh_seed() -> int:
    """A seed taken from the current stream, for showing several calls the same draw."""
    return int(torch.randint(2**62, ()))


def fingerprint() -> int:
    """A number that changes whenever a global generator moves."""
    states = [torch.get_rng_state(), *(torch.cuda.get_rng_state(gpu) for gpu in gpus())]
    _, keys, place, *_ = cast(tuple[Any, ...], np.random.get_state())
    return hash((random.getstate(), keys.tobytes(), place, *(s.numpy().tobytes() for s in states)))
