"""The kind of check in which another attack must not do clearly better than the main one."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from squall.evaluation.checks.base import Audit, Check, Evidence, Verdict, exceeds
from squall.evaluation.search import Offer, Search

# If a weaker kind of attack takes this much accuracy that the gradient attacks left, there is probably more to take.
MOST_GAIN = 0.02
# The length of a trial. An attack that is going to beat the main one shows it within these steps.
TRIAL_STEPS = 20


@dataclass(frozen=True)
class Gains(Evidence):
    """What the attack added to the attacker's chance, and whether it won significantly: in its trial, or in full."""

    gain: Tensor
    won_trial: Tensor
    won_in_full: Tensor


class OtherAttack(Check[Gains]):
    """A brief trial on the sample. One significant win sends the attack, in full, to all the images that are left.

    Attributes:
        title: The attack, as a sentence names it.
        finding: The finding if the check fails.
    """

    evidence = Gains
    sampled: ClassVar[bool] = True
    title: ClassVar[str]
    finding: ClassVar[str]

    @abstractmethod
    def attack(self, search: Search, rows: Tensor, in_full: bool) -> Sequence[Offer]:
        """Attack these rows, and offer what is found."""

    def measure(self, search: Search, rows: Tensor) -> Gains:
        return gains(search, self.attack(search, rows, in_full=False), rows, in_full=False)

    def follow_up(self, search: Search, rows: Tensor) -> Gains:
        return gains(search, self.attack(search, rows, in_full=True), rows, in_full=True)

    def conclude(self, evidence: Gains, audit: Audit) -> Verdict:
        trial_wins, gain = int(evidence.won_trial.sum()), float(evidence.gain.sum()) / len(audit.outcomes.labels)
        if trial_wins and not audit.setup.budget.escalates:
            beat = f"{self.title} beat the main attack on {trial_wins} of the {len(evidence.gain)} images that it had"
            return Verdict("failed", f"{beat}, and this effort does not follow that up. {audit.advice}.", self.finding)
        if not (trial_wins or evidence.won_in_full.any()):
            return Verdict("passed", f"{self.title} did no better than the main attack.")
        took = f"{self.title} took {100 * gain:.1f} points of accuracy that the true gradients had left"
        if exceeds(F.pad(evidence.gain, (0, len(audit.outcomes.labels) - len(evidence.gain))), MOST_GAIN):
            words = f"{took}. The figure includes them, but more may be left. {audit.advice}."
            return Verdict("failed", words, self.finding)
        return Verdict("passed", f"{took}, and the figure includes them.")


def gains(search: Search, offers: Sequence[Offer], rows: Tensor, in_full: bool) -> Gains:
    """What these offers add up to on these rows. A verified gradient's gain is no sign of a fault, and is left out."""
    gain, won = torch.zeros_like(search.best.margin), torch.zeros_like(search.unmoved)
    for offer in offers:
        won[offer.rows] |= offer.won
        if not (offer.gradient and offer.gradient.verified and not offer.gradient.own):
            gain[offer.rows] += offer.gain
    return Gains(gain[rows], won[rows] & (not in_full), won[rows] & in_full)
