"""Choosing the fastest way to run a model whose gradient stays right. No timing enters the choice."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from squall import losses
from squall.attacks.gradients import Backprop
from squall.attacks.loop import Reading
from squall.attacks.task import Task
from squall.core.threats import cosines
from squall.runtime.calling import Model, checked, device_and_dtype
from squall.runtime.fast import Plan, PooledNoise, has_fast_bfloat16, tuned
from squall.runtime.memory import out_of_memory
from squall.runtime.seeding import seeded

CHECK_IMAGES = 4
LEAST_COSINE = 0.9
# Multiply-adds in one image's forward pass, below which the calls' overhead leaves nothing to gain.
LEAST_WORK = 500_000
# The job must be this many times the size of the check.
LEAST_PASSES = 100 * CHECK_IMAGES
# Multiply-adds in the whole job, above which compiling repays its minute or so. On a CPU the convolutions take nearly
# all the time, and it leaves them as they are.
COMPILE_WORK = {"cuda": 1e16}


@dataclass(frozen=True)
class FastCopy:
    """A checked plan, and the margin by which an image must fall under it to be sure to fall in the model itself."""

    plan: Plan = field(default_factory=Plan)
    pooled: bool = False
    tolerance: float = 0.0

    def build(self, model: nn.Module, images: Tensor) -> Model:
        dtype = device_and_dtype(model, images)[1]
        with seeded(0):
            fast = tuned(model, self.plan, images[:2].to(dtype, copy=True), PooledNoise() if self.pooled else None)
        return checked(fast, dtype)


class OpCounter(TorchFunctionMode):
    """Counts the multiply-adds of a call, and notes whether it convolves or draws noise that can be pooled."""

    def __init__(self) -> None:
        super().__init__()
        self.work, self.convolves, self.poolable = 0, False, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func in (F.conv2d, F.linear) and len(args) > 1:
            self.work += out.numel() * args[1][0].numel()
        self.convolves |= func is F.conv2d
        self.poolable |= PooledNoise.serves(func, kwargs)
        return out


def choose_fast_copy(
    model: nn.Module,
    task: Task,
    passes: int,
    *,
    exact: bool = False,
    view: Callable[[Model], Model] = lambda m: m,
    compilable: bool = False,
) -> FastCopy:
    """The first of the promising twins that agrees with the model on a few of the task's images.

    passes: the size of the whole job. exact: keep the model's precision and its own draws.
    view: the gradient repair that the attack will put around the twin. compilable: there will be none.
    """
    if passes < LEAST_PASSES:
        return FastCopy()
    task = task.take(torch.arange(min(CHECK_IMAGES, len(task.images)), device=task.images.device))

    def read(fast: FastCopy) -> Reading:
        source = Backprop(view(fast.build(model, task.images)), losses.soft_margin)
        with seeded(0):
            return source(task.images, task.labels)

    for fast in promising(model, task, passes if compilable else 0, exact):
        try:
            truth, reading = read(FastCopy(pooled=fast.pooled)), read(fast)
        except Exception as failure:  # A stranger's model may fail in any way under another layout or precision.
            if out_of_memory(failure):
                raise
            continue
        error = float((reading.logits - truth.logits).abs().max())
        close = error <= (0.25 if fast.plan.bfloat16 else 1e-3) * float(truth.logits.std(1).mean())
        flat = ~(reading.gradient.flatten(1).any(1) | truth.gradient.flatten(1).any(1))
        if close and (cosines(reading.gradient, truth.gradient) + flat).mean() >= LEAST_COSINE:
            return replace(fast, tolerance=3 * error)
    return FastCopy()


def promising(model: nn.Module, task: Task, passes: int, exact: bool) -> Iterator[FastCopy]:
    """The twins that should pay on this hardware for a job of this size, fastest first."""
    with seeded(0), torch.no_grad(), OpCounter() as survey:
        task.model(task.images)
    work = survey.work / len(task.images)
    device, dtype = device_and_dtype(model, task.images)
    if work < LEAST_WORK or dtype != torch.float32:
        return
    pooled = survey.poolable and device.type == "cpu" and not exact
    layout = survey.convolves and (pooled or not survey.poolable)
    low = has_fast_bfloat16(device) and not exact
    best = Plan(bfloat16=low, channels_last=layout, fold=survey.convolves)
    # Compiled code draws other noise than eager code, so only a model without any can be checked.
    if not task.random and work * passes > COMPILE_WORK.get(device.type, torch.inf):
        yield FastCopy(replace(best, compile=True))
    plans = [best, replace(best, fold=False), replace(best, channels_last=False), replace(best, bfloat16=False)]
    for plan in dict.fromkeys([*plans, Plan(fold=best.fold), Plan()]):
        yield FastCopy(plan, pooled)
