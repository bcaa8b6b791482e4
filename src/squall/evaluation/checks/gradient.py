"""Is there a gradient at all, is it finite, and does it move every image?"""

from dataclasses import dataclass

from torch import Tensor

from squall.evaluation.checks.base import OWN_ATTACK, Audit, Check, Evidence, Verdict
from squall.evaluation.search import Search
from squall.evaluation.setup import NOTHING_LEFT

STATES = {"usable": "misleading", "zero": "zero", "non-finite": "NaN or infinite", "missing": "unavailable"}


@dataclass(frozen=True)
class Movement(Evidence):
    unmoved: Tensor


class HasGradient(Check[Movement]):
    name = "gradient"
    evidence = Movement
    about_attack = False

    def measure(self, search: Search, rows: Tensor) -> Movement:
        return Movement(search.unmoved[rows])

    def conclude(self, evidence: Movement, audit: Audit) -> Verdict:
        diagnosis, unmoved = audit.setup.diagnosis, float(evidence.unmoved.mean())
        if not diagnosis.gradients:
            return Verdict(
                "failed",
                f"The model's gradient is {STATES[diagnosis.gradient]} and no repair gave one, so only black-box "
                f"attacks could work, which are weaker. {OWN_ATTACK}, or give a similar model to transfer from."
                + audit.repair_errors,
                "no_gradient",
            )
        if diagnosis.gradients[0].own and diagnosis.gradient == "non-finite":
            return Verdict(
                "failed",
                "Parts of the gradient are NaN or infinite, and the attack could not move those pixels. Look for a "
                "square root, logarithm or division at zero, and keep its argument away from zero.",
                "non_finite_gradient",
            )
        if min(unmoved, audit.resisted) > NOTHING_LEFT:
            return Verdict(
                "failed",
                f"The gradient is zero at {unmoved:.0%} of the images, which were left to black-box attacks. Look for "
                f"a step that saturates. {OWN_ATTACK}.",
                "zero_gradient",
            )
        return Verdict("passed", f"A finite gradient moved {1 - unmoved:.0%} of the images, or they needed none.")
