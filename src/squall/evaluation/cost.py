"""What a model's randomness costs and buys: its accuracy without it, and against an attacker who knows the seed."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from squall import losses
from squall.attacks.gradients import Backprop
from squall.attacks.gust import DECAY
from squall.attacks.repairs import repaired, under
from squall.attacks.repairs.outputs import ONE_AT_A_TIME
from squall.attacks.rules import Momentum
from squall.core.goals import Goal
from squall.defenses.barrage import barrages_in
from squall.evaluation.search import Search
from squall.runtime.calling import UserModel, attempt
from squall.runtime.fast import frozen_copy
from squall.runtime.randomness import randomness
from squall.runtime.seeding import fresh_seed, replaying

# The attack starts from the audit's adversarial images, so it has only the one draw left to adapt to.
KNOWN_SEED_STEPS = 8
# A batch is split among this many draws, since weight noise gives all images of a call the same luck.
KNOWN_SEEDS = 2


class NoiseOff(TorchFunctionMode):
    """Gaussian noise is zero, and dropout is off. Nothing is drawn for them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.dropout, F.dropout2d):
            return args[0]
        if func is Tensor.normal_:
            return args[0].fill_(kwargs.get("mean", args[1] if len(args) > 1 else 0))
        if zeros := {torch.randn: torch.zeros, torch.randn_like: torch.zeros_like}.get(func):
            return zeros(*args, **{key: value for key, value in kwargs.items() if key != "generator"})  # type: ignore[operator]
        return func(*args, **kwargs)


@torch.no_grad()
def without_randomness(model: UserModel, images: Tensor, goal: Goal) -> Tensor | None:
    """The clean predictions with noise, dropout and barrages off; None if the model is random even so."""

    def predictions() -> Tensor | None:
        module = frozen_copy(model.module) if barrages_in(model.module) else model.module
        for barrage in barrages_in(module):
            barrage.k = 0
        call = under(NoiseOff)(partial(model.call, module))
        return None if randomness(call, images[:2]) == "fresh" else goal.answer(call(images))

    found = attempt(predictions)
    return None if isinstance(found, Exception) else found


def with_known_seed(search: Search) -> Tensor | None:
    """Every image's prediction under an attack that knows the draw; None if a seed does not fix the model's draw."""
    setup, real = search.setup, search.real
    gradient = next((each.gradient for each in setup.substitutes if not each.gradient.inner), None)
    if gradient is None or not setup.model.replayable:
        return None
    # The images to attack are chosen before the draws are, so that none gets two tries.
    left, predictions = search.remaining(), real.goal.answer(real.answers(search.best.points, 1)[0])
    calls = [name for name in gradient.repairs if name == ONE_AT_A_TIME.name]
    for rows in left.chunk(1 if real.whole_batch else KNOWN_SEEDS) if len(left) else ():
        # The attack and its score must meet the same draw, which goes by an image's row. So no image leaves the batch.
        seed, start, task = fresh_seed(), search.best.points[rows], real.take(rows)
        source = Backprop(replaying(seed, repaired(task.model, gradient.repairs)), task.aim(losses.margin))
        known = replace(task, model=replaying(seed, repaired(task.model, calls)), random=False)
        points = known.ascend(source, Momentum(DECAY), KNOWN_SEED_STEPS, start)
        predictions[rows] = real.goal.answer(known.answers(points, 1)[0])
    return predictions
