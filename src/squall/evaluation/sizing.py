"""The size of an audit: how many images go into a batch, and how long it will all take."""

import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from squall import losses
from squall.attacks.gradients import Backprop
from squall.attacks.repairs import repaired
from squall.attacks.repairs.detaching import REATTACH
from squall.attacks.task import Task
from squall.core.errors import InputError
from squall.evaluation.setup import Setup
from squall.runtime import files, memory
from squall.runtime.calling import UserModel, attempt
from squall.runtime.progress import LONG, announce
from squall.runtime.recompute import bytes_an_image, recomputing
from squall.runtime.seeding import seeded

# Some checks compare an image with another in its batch.
LEAST_BATCH = 2
# An audit's time, as a multiple of its main attack's budget: with a sound gradient, and with any other.
WORK = {True: 1.5, False: 4}
# About all that the attacks on a model that is not random take, under the largest budget.
MOST_FIXED_PASSES = 700


def fit_in_memory(model: UserModel, images: Tensor, repair: bool, stack: ExitStack) -> int:
    """How many images a gradient pass may take. If too few fit, passes recompute for as long as `stack` lasts."""
    if (fitting := images_that_fit(model, images, repair)) < LEAST_BATCH:
        stack.enter_context(recomputing(memory.activation_limit(model.device)))
    return max(fitting, LEAST_BATCH)


def images_that_fit(model: UserModel, images: Tensor, repair: bool) -> int:
    """A repair may record what the model itself runs without autograd."""
    limit = memory.activation_limit(model.device)
    for call in [repaired(model, [REATTACH.name])] * repair + [model]:
        if not isinstance(size := attempt(partial(bytes_an_image, call, images[:1], limit)), Exception):
            return limit // max(size, 1)
    return memory.batch_size(images)


def batch_size(images: Tensor, fitting: int, count: int, processes: int, folder: Path | None) -> int:
    """That of the audit which `folder` holds, so that it resumes on any device. Otherwise every process gets one."""
    with suppress(InputError, KeyError):
        if folder is not None and folder.is_dir():
            return files.read_json(folder / files.SETTINGS)["batch_size"]
    share = -(-count // processes) if processes > 1 else fitting
    return max(min(memory.batch_size(images), fitting, share), LEAST_BATCH)


def announce_duration(setup: Setup, probe: Task, size: int, images: float) -> None:
    """From a timed pass on a batch of this `size`, for this many `images` that are left. It changes no result."""
    if not setup.substitutes:
        return
    source, rows = Backprop(setup.substitutes[0].call, losses.margin), torch.arange(size) % len(probe.images)
    steps = setup.budget.steps if setup.model.random else min(setup.budget.steps, MOST_FIXED_PASSES)
    passes = images * steps * WORK[setup.diagnosis.own_is_sound]

    def estimate(part: slice) -> float:
        began = time.perf_counter()
        with seeded(0):
            attempt(lambda: source(probe.images[rows[part]], probe.labels[rows[part]]).gradient.cpu())
        return (time.perf_counter() - began) / len(rows[part]) * passes

    micro_batches = memory.MicroBatches(size)
    if (seconds := micro_batches.next(estimate, 0, size)[0]) > LONG:  # a first pass may include compiling
        seconds = micro_batches.next(estimate, 0, size)[0]
    announce("Unless the model is easily broken, this audit", seconds)
