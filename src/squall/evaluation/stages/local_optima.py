"""Attacks for a margin with local optima. Each follows a smoothed gradient to another basin, and then the true one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from squall import losses
from squall.attacks import APGD, Gust, Square
from squall.attacks.gradients import Backprop, jittered
from squall.attacks.gust import DECAY
from squall.attacks.repairs import under
from squall.attacks.repairs.gates import SmoothReLUs
from squall.attacks.rules import Momentum
from squall.attacks.task import Task
from squall.evaluation.checks.other_gradients import smoothing_noise
from squall.evaluation.search import Search

# The widths of the smoothed ReLUs, in deviations of their input. Networks differ in which of the two serves better.
NARROW, WIDE = 0.1, 0.25
# The steps on the smoothed gradient, in the first try and in each restart; and then on the true one, at half the size.
FIRST_STEPS, RESTART_STEPS, FINAL_STEPS = 16, 60, 8
# An image is tried again if the margin that it lacks is at most this share of what it has gained. Nearly all that
# these attacks turn lack under 0.15, so the first try and Square, which cost the most in all, keep close to that.
REACH = {"first": 0.4, "restart": 1.0, "square": 0.15}
# A model whose gradient is sound gets restarts only if the first try takes more accuracy than this.
SUSPICIOUS_GAIN = 0.01


def local_optima(search: Search, everything: bool = False) -> None:
    """A first try, and restarts if that or the diagnosis calls for them. With `everything`, restarts on every image."""
    setup = search.setup
    if not setup.may_have_local_optima:
        return

    def run(name: str, budget: str, attack: Callable[[Task], Tensor], reach: str) -> Tensor:
        """What the attack adds to each image's chance of being misclassified."""
        rows, best = search.remaining(), search.best
        lacking, gained = -best.margin[rows], (best.margin - best.clean_margin)[rows]
        near = (lacking <= REACH["restart" if everything else reach] * gained) | (everything and reach != "square")
        _, offer = search.attack(name, budget, partial(then_true_gradient, attack), search.strongest, rows[near])
        return torch.zeros_like(best.margin).index_copy_(0, offer.rows, offer.gain)

    def go_on(task: Task) -> Tensor:
        source = Backprop(smooth_relus(task, NARROW).model, task.aim(losses.margin))
        return task.ascend(source, Momentum(DECAY), FIRST_STEPS, search.best.points[task.rows], keep_best=False)

    search.late_gain = run("Momentum on smoothed ReLUs", f"{FIRST_STEPS + FINAL_STEPS} steps", go_on, "first")
    # Where the batch decides the answer, each restart would take all of it, for a figure that is never trusted.
    if setup.diagnosis.batch_dependent and not everything:
        return
    plain = setup.diagnosis.own_is_sound
    if not setup.budget.escalates or (plain and search.late_gain.mean() <= SUSPICIOUS_GAIN and not everything):
        return

    def with_noise(task: Task) -> Tensor:
        return gust.run(replace(task, model=jittered(task.model, smoothing_noise(task)), random=True))

    gust, steps = Gust(RESTART_STEPS), f"{RESTART_STEPS + FINAL_STEPS} steps"
    for width in (WIDE, NARROW):
        run("Gust on smoothed ReLUs", steps, lambda task, width=width: gust.run(smooth_relus(task, width)), "restart")  # type: ignore[misc]
    search.late_gain = run("Gust behind input noise", steps, with_noise, "restart")
    if not search.real.random:
        search.late_gain += run("APGD", steps, APGD(RESTART_STEPS, loss=losses.margin).run, "restart")
        square = Square(search.queries)
        search.late_gain += run("Square, then the gradient", f"{square.steps} queries", square.run, "square")


def smooth_relus(task: Task, width: float) -> Task:
    return replace(task, model=under(partial(SmoothReLUs, width))(task.model))


def then_true_gradient(attack: Callable[[Task], Tensor], task: Task) -> Tensor:
    source = Backprop(task.model, task.aim(losses.margin))
    return task.ascend(source, Momentum(DECAY, reach=0.5), FINAL_STEPS, attack(task), stop=True)
