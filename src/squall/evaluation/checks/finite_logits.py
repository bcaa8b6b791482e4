"""Are all the model's answers finite? Attacks cannot steer by logits that are not."""

import numpy as np

from squall.evaluation.checks.base import Audit, Check, Evidence, Verdict
from squall.results.outcomes import NO_ANSWER


class FiniteLogits(Check[Evidence]):
    name = "finite_logits"
    about_attack = False

    def conclude(self, evidence: Evidence, audit: Audit) -> Verdict:
        answers = np.concatenate([audit.outcomes.clean, audit.outcomes.attacked], 1)
        if not (broken := int((answers == NO_ANSWER).any(1).sum())):
            return Verdict("passed", "No logit was NaN or infinite.")
        return Verdict(
            "failed",
            f"The model gave NaN or infinite logits for {broken} of the {len(answers)} images, and those calls count "
            "as mistakes. Attacks cannot steer by such logits: find the overflow or division by zero, and audit again.",
            "non_finite_logits",
        )
