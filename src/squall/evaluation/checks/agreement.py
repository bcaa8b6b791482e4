"""Where the attack followed other logits than the model's own, does the model misclassify what those do?"""

from dataclasses import dataclass

import torch
from torch import Tensor

from squall.evaluation.checks.base import OWN_ATTACK, Audit, Check, Evidence, Verdict, exceeds
from squall.evaluation.checks.other_attack import MOST_GAIN
from squall.evaluation.search import Search
from squall.evaluation.setup import Setup

# Enough to put each image's two chances within about a tenth.
DRAWS = 16


@dataclass(frozen=True)
class Excess(Evidence):
    """The attacker's chance against the substitute, less that against the model."""

    excess: Tensor


class Agreement(Check[Excess]):
    name = "substitute_agreement"
    evidence = Excess

    def applies(self, setup: Setup) -> bool:
        return bool(setup.substitutes) and setup.substitutes[0].tolerance == torch.inf

    def measure(self, search: Search, rows: Tensor) -> Excess:
        tasks = search.task(search.setup.substitutes[0]), search.real
        theirs, real = ((task.margins([search.best.points], DRAWS)[0] > 0).float().mean(0) for task in tasks)
        return Excess((theirs - real)[rows])

    def conclude(self, evidence: Excess, audit: Audit) -> Verdict:
        name, excess = audit.setup.substitutes[0].gradient.name, 100 * float(evidence.excess.mean())
        found = f"The attack's substitute ({name}) is {excess:+.1f} points more often wrong than the model itself"
        if exceeds(evidence.excess, MOST_GAIN):
            words = f"{found}, so it misses a part of the defence. {OWN_ATTACK}."
            return Verdict("failed", words, "substitute_disagrees")
        return Verdict("passed", f"{found}.")
