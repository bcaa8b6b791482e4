"""Separate, repeatable streams of draws that leave the host program's generators as they were."""

import hashlib
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

P = ParamSpec("P")
T = TypeVar("T")
Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

_adopted: ContextVar[Sequence[Generator]] = ContextVar("adopted", default=())


def derive(seed: int, *stream: object) -> int:
    """A 63-bit seed for the stream with this name, unrelated to that of any other name."""
    digest = hashlib.sha256("/".join(map(str, (seed, *stream))).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def generators() -> list[Any]:
    """Every generator that a model may draw from. The modules `random`, `np.random` and `torch.mps` act as one each."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    metal = [torch.mps] if torch.mps.is_available() else []
    return [torch.default_generator, *gpus, *metal, np.random, random, *_adopted.get()]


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
    """Seed torch, NumPy and `random` for the block, as in `seeded(seed, "attack", chunk)`, and restore them after."""
    number = derive(seed, *stream)
    if torch.cuda.is_available():
        torch.cuda.init()
    with preserved():
        for place, generator in enumerate(generators()):
            reseed(generator, number + place)
        yield


def replaying(seed: int, function: Callable[P, T]) -> Callable[P, T]:
    """`function`, meeting the same draws on every call."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with seeded(seed):
            return function(*args, **kwargs)

    return call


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
