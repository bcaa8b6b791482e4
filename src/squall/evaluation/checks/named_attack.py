"""Where the figure is a named attack's, do the audit's own attacks do no better?"""

from squall.evaluation.checks.base import Audit, Check, Evidence, Verdict
from squall.evaluation.setup import Setup

# Two runs of one strong attack differ by up to this much accuracy.
TOLERANCE = 0.005


class NamedAttack(Check[Evidence]):
    name = "named_attack"
    about_attack = False

    def applies(self, setup: Setup) -> bool:
        return bool(setup.settings["attacks"])

    def conclude(self, evidence: Evidence, audit: Audit) -> Verdict:
        outcomes = audit.outcomes
        if outcomes.own is None:
            return Verdict("skipped", "The audit's own attacks did not run.")
        # Both sets of images were scored on the same draws, so each draw gives one paired difference.
        named, own = (
            outcomes.resisted(answers, audit.setup.settings["reject"]).mean(0)
            for answers in (outcomes.attacked, outcomes.own)
        )
        gaps = named - own
        found = f"The audit's own attacks leave {own.mean():.1%}, and the named attack {named.mean():.1%}"
        if gaps.mean() > max(TOLERANCE, 2 * gaps.std() / len(gaps) ** 0.5):
            words = f"{found}. So the named attack overrates this model: quote the audit's own figure."
            return Verdict("failed", words, "other_gradient_wins")
        return Verdict("passed", f"{found}.")
