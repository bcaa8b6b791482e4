"""Whether a model is random, and how to make a seed decide its draws."""

import gc
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from squall.runtime.seeding import adopting, fingerprint, fresh_seed, generators, get_state, hashable, seeded

Randomness = Literal["fresh", "frozen", "none"]
"""Calls differ; or the model resets a generator so that they do not; or it draws nothing."""

SAMPLERS = ("rand", "normal_", "uniform_", "bernoulli", "multinomial")
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class SamplingDetector(TorchFunctionMode):
    """Notes whether torch draws at all, which shows a generator that the model seeds and then hides or restores."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= getattr(func, "__name__", "").startswith(SAMPLERS)
        return func(*args, **(kwargs or {}))


def same_logits(first: Tensor, second: Tensor) -> bool:
    """Equal, but for the last digits, which a GPU's order of summing may change."""
    return torch.allclose(first, second, rtol=1e-5, atol=1e-7, equal_nan=True)


@torch.no_grad()
def randomness(model: Callable[[Tensor], Tensor], images: Tensor, calls: int = 3) -> Randomness:
    """A model that moves a generator on counts as fresh even when these few answers happen to agree."""
    with seeded(fresh_seed()):
        before = fingerprint()
        with SamplingDetector() as sampling:
            first = model(images)
        after = fingerprint()
        for _ in range(calls - 1):
            if not same_logits(model(images), first) or fingerprint() != after:
                return "fresh"
    return "none" if before == after and not sampling.seen else "frozen"


@torch.no_grad()
def replays(model: Callable[[Tensor], Tensor], images: Tensor, calls: int = 4) -> bool:
    """Whether one seed gives one answer."""
    answers = []
    for _ in range(calls):
        with seeded(0):
            answers.append(model(images))
    return all(same_logits(logits, answers[0]) for logits in answers)


@contextmanager
def seedable(model: Callable[[Tensor], Tensor], images: Tensor) -> Iterator[bool]:
    """Within the block, let `seeded` reach the generators that `model` draws from. Yields whether that worked.

    Beyond the usual ones, these are generators in global variables or closures, and NumPy's unseeded `default_rng()`.
    """
    with ExitStack() as stack:
        if not (works := replays(model, images)):
            stack.enter_context(mock.patch.object(np.random.bit_generator, "randbits", random.getrandbits))
            stack.enter_context(adopting(stray_generators(model, images)))
            works = replays(model, images)
        yield works


@torch.no_grad()
def stray_generators(model: Callable[[Tensor], Tensor], images: Tensor) -> list[Any]:
    """The generators anywhere in the process that a call of `model` moves, and that `seeded` does not know."""
    known = {id(generator) for generator in generators()}
    reachable = gc.get_referents(*gc.get_objects())
    found = {id(value): value for value in reachable if type(value) in GENERATOR_TYPES and id(value) not in known}
    with adopting(list(found.values())):
        before = {key: hashable(get_state(generator)) for key, generator in found.items()}
        model(images)
        return [generator for key, generator in found.items() if hashable(get_state(generator)) != before[key]]
