"""Does the margin jump, in the same places under every draw? An attacker who knows the places picks the better side.

Over very short steps curvature plays no part, so what the gradient fails to predict there is a jump. Jumps that move
with the draw, as the barrage's do, cannot be aimed at, and are left out.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from squall.attacks.gradients import Backprop
from squall.attacks.repairs import REPAIRS, repaired
from squall.evaluation.checks.base import OWN_ATTACK, Audit, Check, Evidence, Verdict, exceeds
from squall.evaluation.checks.finite_differences import SOUND
from squall.evaluation.search import Search
from squall.evaluation.setup import Setup
from squall.losses import margin
from squall.runtime.seeding import fresh_seed, replaying

# A step, in radii. A network is linear over it, and a step that rounds or thresholds still jumps a few times.
STEP = 1 / 32
DIRECTIONS = 4
# The share of the margin's change that may be jumps: what a sound gradient may leave unexplained.
MOST_SHARE = 1 - SOUND**2


@dataclass(frozen=True)
class JumpShare(Evidence):
    share: Tensor


class Jumps(Check[JumpShare]):
    name = "jumps"
    evidence = JumpShare
    sampled = True

    def applies(self, setup: Setup) -> bool:
        if not setup.may_have_local_optima or setup.diagnosis.sound or not setup.model.replayable:
            return False
        main = setup.substitutes[0].gradient
        return main.verified and not (main.repairs and REPAIRS[main.repairs[0]].smooths_jumps)

    def measure(self, search: Search, rows: Tensor) -> JumpShare:
        # Not the fast copy, whose rounding would read as jumps.
        model = repaired(search.setup.model, search.setup.substitutes[0].gradient.repairs)
        task = replace(search.real, model=model).take(rows)
        centre = (task.images + search.best.points[rows]) / 2
        steps = [STEP * task.threat.radius * task.threat.direction(torch.randn_like(centre)) for _ in range(DIRECTIONS)]
        pairs = [((centre + step).clamp(0, 1), (centre - step).clamp(0, 1)) for step in steps]

        def under_one_draw() -> tuple[Tensor, Tensor]:
            """The changes, and the part of them that the gradient misses, `(DIRECTIONS, N)` each."""
            call = replaying(fresh_seed(), task.model)
            gradient = Backprop(call, task.aim(margin))(centre, task.labels).gradient
            with torch.no_grad():
                changes = torch.stack([task.margin(call(ahead)) - task.margin(call(behind)) for ahead, behind in pairs])
            return changes, changes - torch.stack(
                [(gradient * (ahead - behind)).sum((1, 2, 3)) for ahead, behind in pairs]
            )

        changes, missed = under_one_draw()
        other_changes, other_missed = under_one_draw() if task.random else (changes, missed)
        share = (missed * other_missed).sum(0) / (changes.norm(dim=0) * other_changes.norm(dim=0))
        return JumpShare(share.nan_to_num(0.0, 0.0, 0.0).clamp(-1, 1))

    def conclude(self, evidence: JumpShare, audit: Audit) -> Verdict:
        found = f"Over very short steps, {max(float(evidence.share.mean()), 0):.0%} of the margin's change is jumps"
        if exceeds(evidence.share, MOST_SHARE):
            words = (
                f"{found} that no gradient shows. An attacker who knows where they lie can aim at them. {OWN_ATTACK}."
            )
            return Verdict("failed", words, "inexact_gradient")
        return Verdict("passed", f"{found}.")
