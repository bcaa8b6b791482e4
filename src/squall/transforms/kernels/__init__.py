"""Numba kernels for the inner steps that tensor operations make too slow on a CPU.

Each stands behind one operator in a transform's own file, next to the tensor form that serves other devices.
A kernel is compiled when it is first used, and cached on disk.

Most kernels treat a padded plane as one long row, so that a neighbour is a fixed offset away. Their inner loops then
run from zero over slices, which is the form that the compiler turns into vector instructions.
"""

from functools import cache
from importlib import import_module
from types import ModuleType

from torch import Tensor

NUDGE = 2e-4  # In JPEG exact halves are common, and each step of libjpeg rounds them its own way.


def serve(values: Tensor) -> bool:
    """Whether the kernels, rather than the tensor forms, work on these values."""
    return values.is_cpu


@cache
def load(name: str) -> ModuleType:
    """A module of kernels. Importing Numba is slow, so it waits until a kernel is needed."""
    return import_module(f"{__name__}.{name}")
