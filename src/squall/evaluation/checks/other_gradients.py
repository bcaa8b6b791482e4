"""Does a smoothed gradient, or a repair that did not get a full attack, do better than the main one?"""

from dataclasses import replace

import torch
from torch import Tensor

from squall.attacks import Gust
from squall.attacks.gradients import jittered
from squall.attacks.gust import LOW_COHERENCE
from squall.attacks.task import Task
from squall.evaluation.checks.other_attack import TRIAL_STEPS, OtherAttack
from squall.evaluation.search import Offer, Search
from squall.evaluation.setup import Setup, Substitute


def gust_on(search: Search, substitute: Substitute, rows: Tensor, steps: int, prefix: str = "") -> Offer:
    attack = Gust(steps, coherence=search.setup.diagnosis.coherence)
    return search.attack(f"Gust on {prefix}{substitute.gradient.name}", f"{steps} steps", attack, substitute, rows)[1]


def smoothing_noise(task: Task) -> float:
    """Half of what the threat allows a pixel. Such noise evens out all that is finer than the attack's own steps."""
    return float(task.threat.eps * task.threat.direction(torch.ones_like(task.images[:1])).max()) / 2


def smoothed_attack(search: Search, rows: Tensor, steps: int) -> Offer:
    main, sigma = search.setup.substitutes[0], smoothing_noise(search.real)
    smooth = Substitute(replace(main.gradient, verified=False), jittered(main.call, sigma), True, main.tolerance)
    return gust_on(search, smooth, rows, steps, "a smoothed form of ")


class OtherGradients(OtherAttack):
    name = "other_gradients"
    title = "A smoothed or otherwise repaired gradient"
    finding = "other_gradient_wins"

    def applies(self, setup: Setup) -> bool:
        return bool(setup.substitutes) and (self.smooths(setup) or not setup.substitutes[-1].gradient.in_full)

    def smooths(self, setup: Setup) -> bool:
        """A noisy gradient is smoothed by its own noise."""
        return setup.diagnosis.coherence >= LOW_COHERENCE

    def attack(self, search: Search, rows: Tensor, in_full: bool) -> list[Offer]:
        steps = search.setup.budget.other_steps if in_full else TRIAL_STEPS
        offers = [gust_on(search, each, rows, steps) for each in search.setup.substitutes if not each.gradient.in_full]
        return offers + ([smoothed_attack(search, rows, steps)] if self.smooths(search.setup) else [])
