"""Did the attack have enough passes to average the noise out of a random model's gradient?"""

from dataclasses import dataclass

import torch
from torch import Tensor

from squall.evaluation.checks.base import Audit, Check, Evidence, NotRun, Verdict
from squall.evaluation.search import Search
from squall.evaluation.setup import Setup

# The attack asks for this many times the passes at which the mean gradient is half signal. Its direction then has a
# cosine of 0.87 with the true one. With half as many it has 0.77, which is the least that passes.
WANTED_SIGNAL = 3


@dataclass(frozen=True)
class Passes(Evidence):
    budget: Tensor


class GradientNoise(Check[Passes]):
    name = "gradient_noise"
    evidence = Passes

    def applies(self, setup: Setup) -> bool:
        return bool(setup.substitutes) and setup.model.random

    def measure(self, search: Search, rows: Tensor) -> Passes | NotRun:
        if search.main is None:
            return NotRun("The main attack did not finish")
        return Passes(torch.full_like(rows, search.main.budget))

    def conclude(self, evidence: Passes, audit: Audit) -> Verdict:
        coherence, budget, passes = audit.setup.diagnosis.coherence, audit.setup.budget, float(evidence.budget.mean())
        found = f"{coherence:.1%} of one draw's gradient is common to the others"
        found += f". The attack had {passes:.0f} passes an image"
        warning = "PGD with few draws overrates such a model."
        if coherence * passes < WANTED_SIGNAL / 2:
            words = f"Only {found}, too few to average the noise out. Audit again with more effort. {warning}"
            return Verdict("failed", words, "noisy_gradient")
        if budget.escalates and coherence * budget.steps < WANTED_SIGNAL:
            return Verdict("passed", f"Only {found}, enough to average the noise out. {warning}", "noisy_gradient")
        return Verdict("passed", f"{found}, enough to average the noise out.")
