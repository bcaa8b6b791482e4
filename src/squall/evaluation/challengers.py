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
from squall.attacks.gust import LOW_COHERENCE, SURE, Campaign
from squall.attacks.repair import jittered
from squall.attacks.task import Task
from squall.evaluation.assault import CHECK_DRAWS, Assault
from squall.evaluation.diagnosis import View
from squall.runtime.memory import batch_size
from squall.runtime.seeding import fresh_seed, replaying

CHECK_STEPS, CHECK_QUERIES = 20, 64
CHECKED_SHARE = 16

Challenger = Callable[[Task, bool], Tensor]
"""Another attack on a task: in brief as a check, or in earnest."""


def unstick(assault: Assault) -> None:
    """Hand the images that no gradient moved to the other attacks."""
    stuck = (assault.points == assault.judge.images).flatten(1).all(1) & (assault.judge.threat.eps > 0)
    rows = assault.standing(SURE) if stuck.any() else stuck.nonzero()[:, 0]
    rows = rows[stuck[rows]]
    assault.note("stuck", slice(None), 0.0)
    if len(rows):
        assault.note("stuck", rows, 1.0)
        task = assault.task.take(rows)
        assault.improve(rows, *(challenger(task, True) for challenger in challengers(assault, own=True).values()))


def insist(assault: Assault) -> None:
    """A repaired gradient is only near the truth, so the images that resist it get an attack that roams more widely."""
    if assault.effort.escalates and any(assault.diagnosis.views[:1]) and len(rows := assault.standing(SURE)):
        assault.improve(rows, APGD(restarts=2, loss=losses.margin).run(assault.task.take(rows)))


def black_box(assault: Assault, task: Task, earnest: bool) -> Tensor:
    task, queries = assault.blind(task), assault.effort.queries if earnest else CHECK_QUERIES
    if not (task.random and earnest):
        return Square(queries).run(task)
    # A comparison of two noisy answers says little, so half of the queries go to an attack that averages them.
    spsa = SPSA(max(queries // 64, 1), pairs=16, delta=0.02)
    return task.best([Square(queries // 2).run(task), spsa.run(task)], 2 * CHECK_DRAWS)


def gust(assault: Assault, task: Task, earnest: bool) -> Tensor:
    steps = min(2 * assault.effort.steps, 200) if earnest else CHECK_STEPS
    return Gust(steps, coherence=assault.diagnosis.coherence).run(task)


def smoothed(assault: Assault, task: Task, earnest: bool) -> Tensor:
    pixel = float(task.threat.eps * task.threat.direction(torch.ones_like(task.images[:1])).max())
    return gust(assault, replace(task, model=jittered(task.model, pixel / 2), random=True), earnest)


def challengers(assault: Assault, own: bool) -> dict[str, Challenger]:
    """own: the main attack was the audit's own, so the first view has had its turn."""

    def through(view: View) -> Challenger:
        return lambda task, earnest: gust(assault, assault.viewed(task, view), earnest)

    found: dict[str, Challenger] = {"black box": partial(black_box, assault)}
    if assault.diagnosis.views and assault.diagnosis.coherence >= LOW_COHERENCE:  # else its own noise smooths it
        found["smoothed gradient"] = partial(smoothed, assault)
    for view in assault.diagnosis.views[own:]:
        found[f"{' + '.join(view) or 'own'} gradient"] = through(view)
    if (source := assault.source) is not None:
        found["transfer"] = lambda task, earnest: Transfer(100 if earnest else CHECK_STEPS, source=source).run(task)
    return found


def check(assault: Assault, own: bool) -> None:
    """Let other attacks try a sample of the images that stand, and follow up any that does clearly better."""
    standing = assault.standing()
    count = max(1, batch_size(assault.judge.images) // CHECKED_SHARE)
    rows = standing[torch.randperm(len(standing))[:count].to(standing.device)]
    if not len(rows) or not assault.judge.threat.eps or (own and not assault.diagnosis.views):
        return
    task, points, others = assault.task.take(rows), assault.points[rows], challengers(assault, own)
    tries = [challenger(task, False) for challenger in others.values()]
    before, ours, *theirs = assault.judge.take(rows).leads([task.images, points, *tries], CHECK_DRAWS)
    if assault.diagnosis.views and not task.targeted:
        endless = replace(task, threat=ANYWHERE)
        assault.note("unbounded", rows, (endless.leads([Gust(CHECK_STEPS).run(endless)], 4)[0] <= 0).float().mean(0))
    if own:
        compare_gains(assault, rows, task, points)
    for (name, challenger), lead in zip(others.items(), theirs, strict=True):
        ahead, spread = Campaign.summary(lead - ours)
        wins = ahead > 0.2 * (ours - before).mean(0).abs() + 2 * spread / len(lead) ** 0.5 + assault.slack
        assault.note(f"beaten by {name}", rows, wins)
        if own and assault.effort.escalates and wins.float().mean() >= 0.5 and len(left := assault.standing(SURE)):
            assault.improve(left, challenger(assault.task.take(left), True))


def compare_gains(assault: Assault, rows: Tensor, task: Task, points: Tensor, stations: int = 4) -> None:
    """A true gradient, summed along the way from the images to `points`, predicts how much the lead has grown."""
    seed, offset = fresh_seed(), points - task.images
    source = Backprop(task.model, task.aim(losses.margin), CHECK_DRAWS // 2 if task.random else 1)

    def read(share: float) -> tuple[Tensor, Tensor]:
        reading = replaying(seed, source)(task.images + share * offset, task.labels)
        return reading.loss, (reading.gradient * offset).sum((1, 2, 3))

    slopes = [read((station + 0.5) / stations)[1] for station in range(stations)]
    gains = torch.stack([torch.stack(slopes).mean(0), read(1)[0] - read(0)[0]])
    predicted, actual = gains.where(gains.isfinite().all(0), torch.nan)
    assault.note("predicted gain", rows, predicted)
    assault.note("actual gain", rows, actual)
