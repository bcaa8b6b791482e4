"""Were the attacks against local optima still finding more at their end?"""

from dataclasses import dataclass

from torch import Tensor

from squall.evaluation.checks.base import Audit, Check, Evidence, Verdict, exceeds
from squall.evaluation.checks.other_attack import MOST_GAIN
from squall.evaluation.search import Search
from squall.evaluation.setup import Setup


@dataclass(frozen=True)
class LateGain(Evidence):
    gain: Tensor


class LocalOptima(Check[LateGain]):
    name = "local_optima"
    evidence = LateGain

    def applies(self, setup: Setup) -> bool:
        return setup.may_have_local_optima

    def measure(self, search: Search, rows: Tensor) -> LateGain:
        return LateGain(search.late_gain[rows])

    def conclude(self, evidence: LateGain, audit: Audit) -> Verdict:
        found = f"The last restarts on smoothed gradients took {100 * evidence.gain.mean():.1f} points of accuracy"
        if exceeds(evidence.gain, MOST_GAIN):
            words = f"{found}, so the margin has many local optima and more may be left. Audit again with more effort."
            return Verdict("failed", words, "not_converged")
        return Verdict("passed", f"{found}.")
