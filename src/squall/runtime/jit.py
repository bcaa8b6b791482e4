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


def in_parallel(work: Callable[[int, int], Any], count: int) -> None:
    """Share `range(count)` among torch's threads: each calls `work(first, last)`, which should release the GIL."""
    threads = min(torch.get_num_threads(), count)
    if threads <= 1 or team() is None:
        work(0, count)
        return
    parts, errors = iter(range(threads)), []

    def share(_: Any) -> None:
        try:
            for part in parts:
                work(count * part // threads, count * (part + 1) // threads)
        except BaseException as error:  # ctypes would print it and go on
            errors.append(error)

    team()(Work(share), None, threads, 0)
    if errors:
        raise errors[0]
