"""Does a call change the model? The attacks do not exploit its history, and an attacker may."""

from squall.evaluation.checks.base import Audit, Check, Evidence, Verdict


class Stateless(Check[Evidence]):
    name = "stateless"
    about_attack = False

    def conclude(self, evidence: Evidence, audit: Audit) -> Verdict:
        images = min(audit.setup.diagnosis.images, 2)
        if not audit.setup.diagnosis.stateful:
            return Verdict("passed", "A call leaves the model's weights as they were.", images=images)
        return Verdict(
            "failed",
            "The model changes its own weights or buffers as it runs. Every call of the audit started from the state "
            "that it came in, so the figure does not cover an attacker who steers that state with earlier queries.",
            "stateful",
            images,
        )
