"""Were the audited images kept out of training? Robust accuracy on training images is far too high."""

from squall.evaluation.checks.base import Audit, Check, Evidence, Verdict
from squall.evaluation.setup import NOTHING_LEFT, Setup


class UnseenImages(Check[Evidence]):
    name = "unseen_images"
    about_attack = False

    def applies(self, setup: Setup) -> bool:
        return setup.diagnosis.seen is not None

    def conclude(self, evidence: Evidence, audit: Audit) -> Verdict:
        seen, count = audit.setup.diagnosis.seen or 0, len(audit.outcomes.labels)
        found = f"The model was trained on {seen} of the {count} images"
        # Public data sets repeat a few images across their splits, too few to move the figure.
        if seen <= NOTHING_LEFT * count:
            return Verdict("passed", f"{found}.")
        return Verdict(
            "failed",
            f"{found}, so the figures say little of new ones. Audit images that training has not seen: give the data "
            "a train and a test split, and train again.",
            "training_images",
        )
