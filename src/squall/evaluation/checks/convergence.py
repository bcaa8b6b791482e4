"""Had the main attack stopped gaining when it ended?"""

from dataclasses import dataclass

from torch import Tensor

from squall.evaluation.checks.base import Audit, Check, Evidence, NotRun, Verdict, exceeds
from squall.evaluation.search import Search
from squall.evaluation.setup import Setup


@dataclass(frozen=True)
class LateGains(Evidence):
    """The accuracy that the last round took, and that all rounds beyond the usual budget took."""

    last: Tensor
    extra: Tensor


class Convergence(Check[LateGains]):
    name = "convergence"
    evidence = LateGains

    def applies(self, setup: Setup) -> bool:
        return bool(setup.substitutes)

    def measure(self, search: Search, rows: Tensor) -> LateGains | NotRun:
        if search.main is None or search.setup.substitutes[0].gradient.name in search.crashed:
            return NotRun("An attack on the main gradient stopped with an error, which the list of attacks shows")
        return LateGains(search.main.last_gain[rows], search.main.extra_gain[rows])

    def conclude(self, evidence: LateGains, audit: Audit) -> Verdict:
        tolerance, last = audit.setup.budget.tolerance, max(100 * float(evidence.last.mean()), 0)
        if exceeds(evidence.last, tolerance):
            words = f"The attack's last round still took {last:.1f} points of accuracy. Audit again with more effort."
            return Verdict("failed", words, "not_converged")
        if exceeds(evidence.extra, tolerance):
            return Verdict(
                "passed",
                f"The attack had not converged within its usual budget, so it went on, and took a further "
                f"{100 * evidence.extra.mean():.1f} points. Give any other attack on this model many steps.",
                "slow_convergence",
            )
        return Verdict("passed", f"The attack's last round took {last:.1f} points of accuracy.")
