"""What a model's randomness costs and buys: its accuracy without it, and against an attacker who knows the seed."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from squall import losses
from squall.attacks.gradients import Backprop
from squall.attacks.repair import repaired, under
from squall.attacks.rules import Momentum
from squall.attacks.task import Task
from squall.defenses.barrage import barrages_in
from squall.evaluation.diagnosis import Repairs, attempt
from squall.runtime.calling import checked, device_and_dtype
from squall.runtime.fast import frozen_copy
from squall.runtime.seeding import fresh_seed, replaying

KNOWN_SEED_STEPS = 8


class NoiseOff(TorchFunctionMode):
    """Gaussian noise is zero, and dropout is off."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.dropout, F.dropout2d):
            return args[0]
        out = func(*args, **(kwargs or {}))
        return out.zero_() if func in (torch.randn, torch.randn_like) else out


def without_randomness(model: nn.Module, task: Task) -> Tensor | None:
    """The clean predictions with noise, dropout and barrages off; None if the model is random even so."""

    def answers() -> Tensor:
        noise_free = frozen_copy(model) if barrages_in(model) else model
        for barrage in barrages_in(noise_free):
            barrage.k = 0
        call = under(NoiseOff, checked(noise_free, device_and_dtype(model, task.images)[1]))
        few = replace(task, model=call).answers(task.images[:2], 8)
        return call(task.images) if (few == few[0]).all() else few[:0]

    with torch.no_grad():
        logits = attempt(answers)
    return None if logits is None or not len(logits) else logits.argmax(1)


def with_known_seed(task: Task, view: Repairs) -> Tensor | None:
    """The predictions under a short attack that knows the draw; None if seeding does not fix the model's draw."""
    seed = fresh_seed()
    known = replace(task, model=replaying(seed, task.model))
    if not torch.equal(*known.answers(task.images[:2], 2)):
        return None
    source = Backprop(replaying(seed, repaired(task.model, view)), task.aim(losses.margin))
    points = replace(known, random=False).ascend(source, Momentum(0.6), KNOWN_SEED_STEPS, task.images)
    return known.answers(points, 1)[0].argmax(1)
