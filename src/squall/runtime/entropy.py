"""The draws of a deployed defence, which no host program can predict or repeat by seeding or forking."""

import os
import secrets
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from squall.runtime import seeding

# Activation checkpointing runs a call again in the backward pass, and needs the same draw. It restores torch's
# generator for that, so each draw's secret seed is kept under a number from there: this many, for the deepest graph.
REMEMBERED = 100_000
# On any other kind of device, secret noise is drawn on the CPU and moved.
HAVE_GENERATORS = ("cpu", "cuda", "mps", "xpu")

_seeds: OrderedDict[int, int] = OrderedDict()
_current: ContextVar[torch.Generator | None] = ContextVar("current", default=None)


class ForkSafeLock:
    """A lock that a forked child does not inherit in its locked state, and that copies and pickles as a new one."""

    def __init__(self) -> None:
        self.locks: dict[int, threading.RLock] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ForkSafeLock, ()

    def __call__(self) -> threading.RLock:
        return self.locks.setdefault(os.getpid(), threading.RLock())


_lock = ForkSafeLock()


def secret_generator(device: torch.device | str = "cpu") -> torch.Generator | None:
    """A generator for one draw, seeded by the operating system. Within `seeded` it is None, for torch's own."""
    if seeding.is_seeded():
        return None
    if torch._C._current_graph_task_id() != -1:  # in a backward pass, so a call is being run again
        before = torch.get_rng_state()
        if (seed := _seeds.get(ticket())) is None:  # it was made within `seeded`
            torch.set_rng_state(before)
            return None
        return torch.Generator(device).manual_seed(seed)
    seed = secrets.randbits(63)
    if not seeding.open_blocks:  # else torch's generator is another thread's, and its numbers will come again
        with _lock():
            _seeds[number := ticket()] = seed
            _seeds.move_to_end(number)
            if len(_seeds) > REMEMBERED:
                _seeds.popitem(last=False)
    return torch.Generator(device).manual_seed(seed)


def ticket() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def unpredictable() -> Iterator[None]:
    """Within the block, `current_generator` is a secret one on the CPU."""
    token = _current.set(secret_generator())
    try:
        yield
    finally:
        _current.reset(token)


def current_generator() -> torch.Generator | None:
    return _current.get()


def gaussian_like(tensor: Tensor) -> Tensor:
    """Standard normal noise that is unpredictable, also in compiled code. An exported graph draws for itself."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return torch.randn_like(tensor)
    if torch.compiler.is_compiling():
        # Training compiles under `seeded`, where the compiler may fuse the draw.
        return torch.randn_like(tensor) if seeding.open_blocks else opaque_gaussian(tensor.detach())
    return torch.randn_like(tensor) if seeding.is_seeded() else secret_gaussian(tensor)


def drawing_device(device: torch.device) -> torch.device:
    return device if device.type in HAVE_GENERATORS else torch.device("cpu")


def secret_gaussian(tensor: Tensor) -> Tensor:
    device = drawing_device(tensor.device)
    if (generator := secret_generator(device)) is None:
        return torch.randn_like(tensor)
    return torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype, device=device).to(tensor.device)


@torch.library.custom_op("squall::gaussian_like", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def opaque_gaussian(tensor: Tensor) -> Tensor:
    return secret_gaussian(tensor).contiguous()


opaque_gaussian.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
