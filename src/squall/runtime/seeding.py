"""Separate, repeatable streams of draws that leave the host program's generators as they were."""

import hashlib
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

_adopted: ContextVar[Sequence[Generator]] = ContextVar("adopted", default=())
_is_seeded: ContextVar[bool] = ContextVar("is_seeded", default=False)
# The `seeded` blocks that are open in any thread. Compiled code can read this, and not a context variable.
open_blocks = 0


def derive(seed: int, *stream: object) -> int:
    """A 63-bit seed for the stream with this name, unrelated to that of any other name."""
    digest = hashlib.sha256("/".join(map(str, (seed, *stream))).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def generators() -> list[Any]:
    """Every generator that a model may draw from. The modules `random`, `np.random` and `torch.mps` act as one each."""
    return [torch.default_generator, *device_generators(), np.random, random, *_adopted.get()]


def device_generators() -> list[Any]:
    """CUDA is not started for this, since a process that has started it cannot fork."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [*gpus, *([torch.mps] if torch.mps.is_available() else [])]


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return next(getattr(generator, n) for n in ("get_state", "getstate", "get_rng_state") if hasattr(generator, n))()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        next(getattr(generator, n) for n in ("set_state", "setstate", "set_rng_state") if hasattr(generator, n))(state)


def reseed(generator: Any, number: int) -> None:
    if isinstance(generator, np.random.Generator):
        set_state(generator, type(generator.bit_generator)(number).state)
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(number)
    else:
        generator.seed(number % 2**32)


@contextmanager
def preserved(chosen: Sequence[Generator] | None = None) -> Iterator[None]:
    """Restore these generators, by default all, after the block."""
    states = [(generator, get_state(generator)) for generator in (generators() if chosen is None else chosen)]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)


@contextmanager
def adopting(own: Sequence[Generator]) -> Iterator[None]:
    """Within the block, seed and preserve a model's own generators along with the global ones."""
    token = _adopted.set([*_adopted.get(), *own])
    try:
        with preserved(own):
            yield
    finally:
        _adopted.reset(token)


@contextmanager
def seeded(seed: int, *stream: object) -> Iterator[None]:
    """Make every draw in the block follow from `seed`, those of Squall's defences too.

    It seeds torch, NumPy and `random`, and restores them afterwards. Defences that other threads call meanwhile stay
    unpredictable. A GPU must be in use before the block, as it is once a model has been moved there.

    Args:
        stream: Further words that pick one of the seed's unrelated streams, as in `seeded(seed, "attack", 3)`.
    """
    global open_blocks
    number = derive(seed, *stream)
    with preserved():
        for place, generator in enumerate([np.random, random, *_adopted.get()], start=1):
            reseed(generator, number + place)
        torch.default_generator.manual_seed(number)
        # All GPUs get one seed, so that a model draws alike on each.
        for generator in device_generators():
            reseed(generator, number)
        token, open_blocks = _is_seeded.set(True), open_blocks + 1
        try:
            yield
        finally:
            _is_seeded.reset(token)
            open_blocks -= 1


def is_seeded() -> bool:
    return _is_seeded.get()


def replaying[**P, T](seed: int, function: Callable[P, T]) -> Callable[P, T]:
    """`function`, meeting the same draws on every call."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with seeded(seed):
            return function(*args, **kwargs)

    return call


def rewinding[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`function`, meeting on every call the draws that come next now."""
    states = [(generator, get_state(generator)) for generator in generators()]
    context = copy_context()  # a backward pass may run in another thread

    def rewound(*args: P.args, **kwargs: P.kwargs) -> T:
        with preserved():
            for generator, state in states:
                set_state(generator, state)
            return function(*args, **kwargs)

    return lambda *args, **kwargs: context.copy().run(rewound, *args, **kwargs)


def fresh_seed() -> int:
    """A seed taken from the current stream, for showing several calls the same draw."""
    return int(torch.randint(2**62, ()))


def fingerprint() -> int:
    """A number that changes whenever a generator moves."""
    return hash(tuple(hashable(get_state(generator)) for generator in generators()))


def hashable(state: Any) -> Any:
    if isinstance(state, torch.Tensor | np.ndarray):
        return np.asarray(state).tobytes()
    if isinstance(state, dict | tuple):
        return tuple(map(hashable, state.values() if isinstance(state, dict) else state))
    return state
