"""Does the attack succeed when it may change the images at will? Any working attack does."""

from dataclasses import dataclass, replace

from torch import Tensor

from squall.attacks import Gust
from squall.attacks.distance import ANYWHERE
from squall.core.goals import Goal, Targeted
from squall.evaluation.checks.base import Audit, Check, Evidence, Verdict
from squall.evaluation.search import Search
from squall.evaluation.setup import Setup

# Steps as large as the pixel range need few to cross it.
STEPS, DRAWS = 20, 4
# Chance, and a short attack on a very noisy gradient, leave less than this.
MOST_ACCURACY = 0.3


@dataclass(frozen=True)
class Resistance(Evidence):
    resisted: Tensor


class Unbounded(Check[Resistance]):
    name = "unbounded"
    evidence = Resistance
    sampled = True

    def applies(self, setup: Setup) -> bool:
        return bool(setup.substitutes)

    def measure(self, search: Search, rows: Tensor) -> Resistance:
        task, real = (
            replace(search.task(search.setup.substitutes[0]).take(rows), threat=ANYWHERE),
            search.real.take(rows),
        )
        if isinstance(task.goal, Targeted):  # some classes are never the answer, so ask only for another one than now
            now = real.goal.answer(real.answers(task.images, 1)[0])
            task, real = (replace(each, goal=Goal(among=real.goal.among), labels=now) for each in (task, real))
        return Resistance((real.margins([Gust(STEPS).run(task)], DRAWS)[0] <= 0).float().mean(0))

    def conclude(self, evidence: Resistance, audit: Audit) -> Verdict:
        left = float(evidence.resisted.mean())
        found = f"The images that resisted keep {left:.0%} accuracy when the attack may change them at will"
        if left > MOST_ACCURACY:
            words = (
                f"{found}, which no working attack allows. Check that the answer and the gradient depend on the input."
            )
            return Verdict("failed", words, "survives_unbounded")
        return Verdict("passed", f"{found}.")
