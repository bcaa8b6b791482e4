"""Compiling loops with Numba, and running them on torch's threads."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile `function`. Sums may be reordered, and nothing checks an index or a divisor."""
    import numba

    options |= {"nogil": True, "fastmath": {"reassoc", "contract", "nsz", "arcp", "nnan"}, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # There is no writable folder for the cache.
        return numba.njit(**options)(function)


def helper(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile a step that only kernels call. It may not allocate, and so need not count references to its slices."""
    return kernel(function, _nrt=False, no_cpython_wrapper=True, **options)


@cache
def team() -> Any:
    """The entry to torch's OpenMP threads, or None. They spin between operations, and would starve any others."""
    with suppress(AttributeError, OSError):
        start = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        start.argtypes, start.restype = (Work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
        return start
    return None


def in_parallel(work: Callable[[int, int], Any], count: int, grain: int | None = None) -> None:
    """Share `range(count)` among torch's threads, which call `work(first, last)`. It should mostly release the GIL.

    A thread takes `grain` at a time, or else its even share. Within `work`, torch's own operations use one thread.
    """
    threads = min(torch.get_num_threads(), count)
    if threads <= 1 or team() is None:
        work(0, count)
        return
    grain = grain or -(-count // threads)
    starts, errors = iter(range(0, count, grain)), list[BaseException]()

    def share(_: Any) -> None:
        try:
            for first in starts:
                if not errors:
                    work(first, min(first + grain, count))
        except BaseException as error:  # ctypes would print it and go on
            errors.append(error)

    team()(Work(share), None, threads, 0)
    if errors:
        raise errors[0]
