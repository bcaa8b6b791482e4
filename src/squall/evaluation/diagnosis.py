"""A first look at the model, on a few images: is it random, where is its gradient, and how noisy is that?"""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from squall import losses
from squall.attacks.gradients import Backprop, input_gradient
from squall.attacks.planning import FastCopy, choose_fast_copy
from squall.attacks.repair import repaired
from squall.attacks.rules import Momentum
from squall.attacks.task import Task
from squall.core.threats import cosines
from squall.evaluation.scoring import PROBE_CALLS
from squall.runtime.calling import Model, isolated, randomness
from squall.runtime.fast import Plan
from squall.runtime.memory import out_of_memory
from squall.runtime.seeding import fresh_seed, seeded

Repairs = tuple[str, ...]
"""The names of the repairs that stand between the attack and the model."""

INSIDES: tuple[Repairs, ...] = (
    (),
    ("straight-through",),
    ("reattach",),
    ("reattach", "straight-through"),
    ("bridge",),
    ("bypass",),
)
PROBE_IMAGES = 16
RACE_STEPS = 8
USUAL_SPREAD = (1e-2, 1e2)


@dataclass(frozen=True)
class Diagnosis:
    """What the first look found. It is stored, so that a resumed or sharded audit attacks in the same way.

    randomness: "fresh", "frozen" or "none".
    output: "logits", "probabilities" or "scaled".
    gradient: the model's own is "usable", "zero", "non-finite" or "missing" (the backward pass fails).
    views: the distinct ways to a gradient that are not clearly beaten, the likeliest first. Empty if there is none.
    coherence: the share of one draw's squared gradient that other draws have too.
    positional: the model is not random, yet an image's answer changes with its row, as under a replayed draw.
    """

    randomness: str
    output: str
    gradient: str
    views: tuple[Repairs, ...]
    coherence: float
    batch_dependent: bool
    positional: bool
    fast: FastCopy

    @property
    def random(self) -> bool:
        return self.randomness == "fresh"

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        fast = stored.pop("fast")
        return stored | {"twin": {"plan": fast["plan"], "pooled": fast["pooled"], "slack": fast["tolerance"]}}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        rest, copy = {key: value for key, value in stored.items() if key != "twin"}, stored["twin"]
        fast = FastCopy(Plan(**copy["plan"]), copy["pooled"], copy["slack"])
        return replace(cls(**rest, fast=fast), views=tuple(map(tuple, stored["views"])))


def in_train_mode(model: nn.Module) -> bool:
    """Whether a module that acts on its mode is in train mode. Mere containers are often left so, and do not count."""

    def acts_on_mode(module: nn.Module) -> bool:
        code = getattr(inspect.getattr_static(type(module), "forward"), "__code__", None)
        return code is not None and "training" in code.co_names

    return any(module.training and acts_on_mode(module) for module in model.modules())


def diagnose(model: nn.Module, task: Task, passes: int, *, repair: bool, exact: bool) -> Diagnosis:
    """passes: the size of the whole job. exact: keep full precision for a model that is not random."""
    task = spread_over(task, PROBE_IMAGES)
    kind = randomness(task.model, task.threat.start(task.images[:4]), PROBE_CALLS)
    task = replace(task, random=kind == "fresh", model=isolated(task.model) if kind == "frozen" else task.model)
    output = kind_of_output(task.answers(task.images, 1)[0])
    gradient, views = find_views(task, output, repair)
    fast = FastCopy()
    if kind != "frozen":
        view = partial(repaired, repairs=views[0] if views else ())
        # Steps that hide a gradient tend to be ones that a rounding error can tip.
        exact = not views or (not task.random and (exact or bool(views[0])))
        fast = choose_fast_copy(model, task, passes, exact=exact, view=view, compilable=views == [()])
    shared = coherence(replace(task, model=repaired(task.model, views[0]))) if views and task.random else 1.0
    return Diagnosis(kind, output, gradient, tuple(views), shared, depends_on_batch(task), depends_on_row(task), fast)


def spread_over(task: Task, count: int) -> Task:
    """At most `count` of the task's images, evenly spaced."""
    total = len(task.images)
    return task.take(torch.arange(min(count, total), device=task.images.device) * total // min(count, total))


def kind_of_output(logits: Tensor) -> str:
    logits = logits[logits.isfinite().all(1)]
    if not len(logits):
        return "logits"
    if logits.min() >= 0 and (logits.sum(1) - 1).abs().max() < 1e-2:
        return "probabilities"
    spread = float(logits.std(1).median())
    return "scaled" if spread > USUAL_SPREAD[1] or 0 < spread < USUAL_SPREAD[0] else "logits"


def attempt(job: Callable[[], Tensor]) -> Tensor | None:
    """The job's result, or None if a stranger's model fails on it, as it may in any way."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return job()
    except Exception as error:
        if out_of_memory(error):
            raise
        return None


def raw_gradient(model: Model, task: Task, seed: int) -> Tensor:
    points = task.images.clone().requires_grad_()
    with seeded(seed):
        return input_gradient(losses.soft_margin(model(points), task.labels), points)


def changes_logits(task: Task, seed: int) -> bool:
    """Whether the model does more to its network's logits than scale or shift them."""

    def centred(view: Repairs) -> Tensor:
        with seeded(seed), torch.no_grad():
            logits = repaired(task.model, view)(task.images)
        return (logits - logits.mean(1, keepdim=True)).reshape(1, 1, 1, -1)

    inner = attempt(partial(centred, ("tap",)))
    return inner is not None and not cosines(centred(()), inner) > 1 - 1e-5


def find_views(task: Task, output: str, repair: bool) -> tuple[str, list[Repairs]]:
    """The state of the model's own gradient, and the distinct views that give a good one."""
    few, seed = spread_over(task, 4), fresh_seed()
    views = list(INSIDES) if repair else [()]
    tapped = [(*inside, "tap") for inside in INSIDES]
    if repair and changes_logits(few, seed):
        views = [*tapped, *views] if output == "probabilities" else [(), *tapped, *views[1:]]

    def gradient_of(view: Repairs) -> Tensor | None:
        return attempt(partial(raw_gradient, repaired(task.model, view), few, seed))

    own = gradient_of(())
    state = (
        "missing" if own is None else "non-finite" if not own.isfinite().all() else "usable" if own.any() else "zero"
    )

    distinct: dict[Repairs, Tensor] = {}
    for view in dict.fromkeys([*views, *tapped] if repair and state != "usable" else views):
        gradient = gradient_of(view) if view else own
        if gradient is not None and (gradient := gradient.nan_to_num(0.0, 0.0, 0.0)).any():
            flat = ~gradient.flatten(1).any(1)
            if not any(((cosines(gradient, other) > 0.99) | flat).all() for other in distinct.values()):
                distinct[view] = gradient
    return state, race(task, list(distinct)) if len(distinct) > 1 else list(distinct)


def race(task: Task, views: list[Repairs]) -> list[Repairs]:
    """The views, in their order, less those that another clearly beats in a short attack."""
    points = {}
    for view in views:
        source = Backprop(repaired(task.model, view), task.aim(losses.margin))
        reached = attempt(partial(task.ascend, source, Momentum(0.8), RACE_STEPS, task.images, keep_best=False))
        if reached is not None:
            points[view] = reached
    if len(points) < 2:
        return list(points)
    margins = task.margins(list(points.values()), 4).mean(1)
    ahead = (margins[:, None] > margins[None]).sum(2)  # on how many images one view beats another
    clearly = ahead - ahead.T > 2.5 * (ahead + ahead.T).sqrt()
    return [view for view, beaten in zip(points, clearly.any(0), strict=True) if not beaten] or list(points)


def coherence(task: Task, draws: int = 8) -> float:
    source = Backprop(task.model, losses.soft_margin)
    total, squares = torch.zeros_like(task.images), task.images.new_zeros(len(task.images))
    for _ in range(draws):
        gradient = source(task.images, task.labels).gradient
        total, squares = total + gradient, squares + gradient.square().sum((1, 2, 3))
    shares = (total.square().sum((1, 2, 3)) - squares) / ((draws - 1) * squares)
    return float(shares.nanmean().nan_to_num(1.0).clamp(1e-4, 1))


def depends_on_row(task: Task) -> bool:
    if task.random:
        return False
    first, second = task.answers(task.images[:1].repeat(2, 1, 1, 1), 1)[0]
    return bool((first - second).abs().max() > 1e-2 * first.std())


def depends_on_batch(task: Task, draws: int = 6) -> bool:
    """Whether the first images' logits move, by more than the draws explain, when the others turn into dark noise."""
    images = spread_over(task, 8).images
    kept = len(images) // 2
    if not kept:
        return False
    altered, seed, answers = torch.cat([images[:kept], 0.25 * torch.rand_like(images[kept:])]), fresh_seed(), []
    for batch in (images, altered):
        with seeded(seed):
            answers.append(task.answers(batch, draws)[:, :kept].nan_to_num(0.0, 0.0, 0.0))
    shift = answers[0] - answers[1]
    chance = shift.var(0).mean() / draws if task.random else 0
    return bool(shift.mean(0).square().mean() > 50 * chance + 1e-3 * answers[0].var(2).mean())
