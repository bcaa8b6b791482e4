"""The gradient attacks that every effort runs."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from squall.attacks import Gust
from squall.attacks.gust import LOOK_DRAWS, GustRun
from squall.attacks.task import Task, softened
from squall.evaluation.checks.black_box import black_box_attacks
from squall.evaluation.checks.gradient_noise import WANTED_SIGNAL
from squall.evaluation.checks.other_gradients import gust_on
from squall.evaluation.checks.transfer import transfer_attack
from squall.evaluation.diagnosis import PROBE_BATCH, substitute
from squall.evaluation.search import MainAttack, Search
from squall.evaluation.setup import NOTHING_LEFT
from squall.evaluation.substitutes import GradientFinder

# However few images the model gets right, the main attack has this share of its budget.
LEAST_SHARE = 0.5
# A model that is not random has no noise to average. It gets this share of the steps, and no more than the most, since
# the attacks against local optima make better use of the rest.
FIXED_SHARE, MOST_FIXED_STEPS = 0.6, 250
# A gradient that improves this share of the images that it is given, three to one, serves the later attacks too.
MOST_IMAGES = 0.75


def main_attack(search: Search) -> None:
    """Gust on the best gradient, doubled in length for as long as it is unfinished and the budget allows."""
    if search.setup.substitutes:
        main, budget = search.setup.substitutes[0], search.setup.budget
        words = f"{usual_steps(search)} steps" + f", up to {budget.most_steps} while it gains" * budget.escalates
        search.attack(f"Gust on {main.gradient.name}", words, partial(converge, search), main, search.all_rows)


def usual_steps(search: Search) -> int:
    budget = search.setup.budget
    fixed = min(int(FIXED_SHARE * budget.steps), MOST_FIXED_STEPS) if budget.escalates else budget.steps
    return budget.steps if search.real.random else fixed


def converge(search: Search, task: Task) -> Tensor:
    budget, coherence = search.setup.budget, search.setup.diagnosis.coherence
    run = GustRun(replace(task, on_reading=search.progress), Gust(coherence=coherence))
    run.spend(spent := int(usual_steps(search) * max(run.clean_accuracy, LEAST_SHARE)))
    gain, extra = last_gain(run), torch.zeros_like(run.margin)
    while spent < budget.most_steps and (gain.mean() > budget.tolerance or spent * coherence < WANTED_SIGNAL):
        if (search.selector.margins([run.points], 2 * LOOK_DRAWS) <= 0).float().mean() < NOTHING_LEFT:
            break
        run.spend(more := min(spent, budget.most_steps - spent))
        gain, spent = last_gain(run), spent + more
        extra += gain
    search.main = MainAttack(spent, gain, extra)
    return run.points


def last_gain(run: GustRun) -> Tensor:
    """How much the last round added to each image's chance of being misclassified."""
    gain = torch.zeros_like(run.margin)
    rows = (run.points != run.earlier).flatten(1).any(1).nonzero()[:, 0]
    if len(rows) and run.rounds > 1 and len(run.undecided):
        margins = run.task.take(rows).margins([run.earlier[rows], run.points[rows]], LOOK_DRAWS)
        gain[rows] = softened(margins).sigmoid().mean(1).diff(dim=0)[0].to(gain.dtype)
    return gain


def other_substitutes(search: Search) -> None:
    """A full attack through each further gradient that may do better, on the images that are left."""
    for each in search.setup.substitutes[1:]:
        if each.gradient.in_full:
            offer = gust_on(search, each, search.remaining(), search.setup.budget.other_steps)
            if offer.run.improved > MOST_IMAGES * offer.run.images:
                search.strongest = each


def unmoved_images(search: Search) -> None:
    """Images that no gradient has moved get a search for repairs of their own, and then attacks without a gradient.

    The first look sees only a few images, and a model may hide its gradient on others.
    """
    setup, steps = search.setup, search.setup.budget.other_steps
    if len(rows := unmoved(search)) and setup.substitutes and setup.settings["repair"]:
        part = replace(search.real, whole_batch=False).take(rows[:PROBE_BATCH])
        for gradient in GradientFinder([part], setup.model.replayable).find(None, repair=True):
            if gradient.in_full and all(gradient.repairs != each.gradient.repairs for each in setup.substitutes):
                gust_on(search, substitute(setup.model, gradient, part.images), rows, steps)
    search.unmoved[rows := unmoved(search)] = True
    if len(rows):
        if setup.source is not None:
            transfer_attack(search, setup.source, rows, steps)
        black_box_attacks(search, rows[torch.isin(rows, search.remaining())], search.queries)


def unmoved(search: Search) -> Tensor:
    rows = search.remaining()
    return rows[~search.moved[rows]] if search.real.threat.eps else rows[:0]
