"""Other attacks that should not beat the main one, and the checks that set them against it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from squall import losses
from squall.attacks import APGD, SPSA, Gust, Square, Transfer
from squall.attacks.distance import ANYWHERE
from squall.attacks.gradients import Backprop
from squall.attacks.gust import LOW_COHERENCE, SURE, GustRun
from squall.attacks.repair import jittered
from squall.attacks.task import Task
from squall.evaluation.diagnosis import Repairs
from squall.evaluation.search import CHECK_DRAWS, Search
from squall.runtime.memory import batch_size
from squall.runtime.seeding import fresh_seed, replaying

CHECK_STEPS, CHECK_QUERIES = 20, 64
CHECKED_SHARE = 16

OtherAttack = Callable[[Task, bool], Tensor]
"""Another attack on a task: in brief as a check, or in earnest."""


def attack_unmoved(search: Search) -> None:
    """Hand the images that no gradient moved to the other attacks."""
    stuck = (search.points == search.real.images).flatten(1).all(1) & (search.real.threat.eps > 0)
    rows = search.remaining(SURE) if stuck.any() else stuck.nonzero()[:, 0]
    rows = rows[stuck[rows]]
    search.note("stuck", slice(None), 0.0)
    if len(rows):
        search.note("stuck", rows, 1.0)
        task = search.task.take(rows)
        search.improve(rows, *(other_attack(task, True) for other_attack in other_attacks(search, own=True).values()))


def attack_repaired(search: Search) -> None:
    """A repaired gradient is only near the truth, so the images that resist it get an attack that roams more widely."""
    if search.effort.escalates and any(search.diagnosis.views[:1]) and len(rows := search.remaining(SURE)):
        search.improve(rows, APGD(restarts=2, loss=losses.margin).run(search.task.take(rows)))


def black_box(search: Search, task: Task, earnest: bool) -> Tensor:
    task, queries = search.blind(task), search.effort.queries if earnest else CHECK_QUERIES
    if not (task.random and earnest):
        return Square(queries).run(task)
    # A comparison of two noisy answers says little, so half of the queries go to an attack that averages them.
    spsa = SPSA(max(queries // 64, 1), pairs=16, delta=0.02)
    return task.best([Square(queries // 2).run(task), spsa.run(task)], 2 * CHECK_DRAWS)


def gust(search: Search, task: Task, earnest: bool) -> Tensor:
    steps = min(2 * search.effort.steps, 200) if earnest else CHECK_STEPS
    return Gust(steps, coherence=search.diagnosis.coherence).run(task)


def smoothed(search: Search, task: Task, earnest: bool) -> Tensor:
    pixel = float(task.threat.eps * task.threat.direction(torch.ones_like(task.images[:1])).max())
    return gust(search, replace(task, model=jittered(task.model, pixel / 2), random=True), earnest)


def other_attacks(search: Search, own: bool) -> dict[str, OtherAttack]:
    """own: the main attack was the audit's own, so the first view has had its turn."""

    def through(view: Repairs) -> OtherAttack:
        return lambda task, earnest: gust(search, search.viewed(task, view), earnest)

    found: dict[str, OtherAttack] = {"black box": partial(black_box, search)}
    if search.diagnosis.views and search.diagnosis.coherence >= LOW_COHERENCE:  # else its own noise smooths it
        found["smoothed gradient"] = partial(smoothed, search)
    for view in search.diagnosis.views[own:]:
        found[f"{' + '.join(view) or 'own'} gradient"] = through(view)
    if (source := search.source) is not None:
        found["transfer"] = lambda task, earnest: Transfer(100 if earnest else CHECK_STEPS, source=source).run(task)
    return found


def check(search: Search, own: bool) -> None:
    """Let other attacks try a sample of the images that stand, and follow up any that does clearly better."""
    remaining = search.remaining()
    count = max(1, batch_size(search.real.images) // CHECKED_SHARE)
    rows = remaining[torch.randperm(len(remaining))[:count].to(remaining.device)]
    if not len(rows) or not search.real.threat.eps or (own and not search.diagnosis.views):
        return
    task, points, others = search.task.take(rows), search.points[rows], other_attacks(search, own)
    tries = [other_attack(task, False) for other_attack in others.values()]
    before, ours, *theirs = search.real.take(rows).margins([task.images, points, *tries], CHECK_DRAWS)
    if search.diagnosis.views and not task.targeted:
        endless = replace(task, threat=ANYWHERE)
        search.note("unbounded", rows, (endless.margins([Gust(CHECK_STEPS).run(endless)], 4)[0] <= 0).float().mean(0))
    if own:
        compare_gains(search, rows, task, points)
    for (name, other_attack), margin in zip(others.items(), theirs, strict=True):
        ahead, spread = GustRun.summary(margin - ours)
        wins = ahead > 0.2 * (ours - before).mean(0).abs() + 2 * spread / len(margin) ** 0.5 + search.tolerance
        search.note(f"beaten by {name}", rows, wins)
        if own and search.effort.escalates and wins.float().mean() >= 0.5 and len(left := search.remaining(SURE)):
            search.improve(left, other_attack(search.task.take(left), True))


def compare_gains(search: Search, rows: Tensor, task: Task, points: Tensor, stations: int = 4) -> None:
    """A true gradient, summed along the way from the images to `points`, predicts how much the lead has grown."""
    seed, offset = fresh_seed(), points - task.images
    source = Backprop(task.model, task.aim(losses.margin), CHECK_DRAWS // 2 if task.random else 1)

    def read(share: float) -> tuple[Tensor, Tensor]:
        reading = replaying(seed, source)(task.images + share * offset, task.labels)
        return reading.loss, (reading.gradient * offset).sum((1, 2, 3))

    slopes = [read((station + 0.5) / stations)[1] for station in range(stations)]
    gains = torch.stack([torch.stack(slopes).mean(0), read(1)[0] - read(0)[0]])
    predicted, actual = gains.where(gains.isfinite().all(0), torch.nan)
    search.note("predicted gain", rows, predicted)
    search.note("actual gain", rows, actual)
