"""Does an image's answer depend on the other images in its batch? The attacks do not exploit that, and others may."""

import torch

from squall.attacks.task import Task
from squall.evaluation.checks.base import Audit, Check, Evidence, Verdict
from squall.runtime.seeding import fresh_seed, seeded

# Paired draws for a random model. The shift must exceed what they explain this many times over, since a defence that
# draws as it goes gives the same image other noise in another batch.
DRAWS, BEYOND_CHANCE = 6, 50
# A shift below this share of the logits' variance is rounding.
ROUNDING = 1e-3
# The other images become noise of this brightness, whose statistics are far from those of any data.
DARK = 0.25


def depends_on_batch(task: Task) -> bool:
    """Whether the first images' logits move when the others turn into dark noise."""
    images, kept = task.images, len(task.images) // 2
    if not kept:
        return False
    altered, seed, answers = torch.cat([images[:kept], DARK * torch.rand_like(images[kept:])]), fresh_seed(), []
    for batch in (images, altered):
        with seeded(seed):
            answers.append(task.answers(batch, DRAWS)[:, :kept].nan_to_num(0.0, 0.0, 0.0))
    shift = answers[0] - answers[1]
    chance = shift.var(0).mean() / DRAWS if task.random else 0
    return bool(shift.mean(0).square().mean() > BEYOND_CHANCE * chance + ROUNDING * answers[0].var(2).mean())


def differs_by_row(task: Task) -> bool:
    """Whether two copies of an image in one batch get different answers."""
    first, second = task.answers(task.images[:1].repeat(2, 1, 1, 1), 1)[0]
    return bool((first - second).square().mean() > ROUNDING**2 * first.var())


class BatchIndependence(Check[Evidence]):
    name = "batch_independence"
    about_attack = False

    def conclude(self, evidence: Evidence, audit: Audit) -> Verdict:
        images = min(audit.setup.diagnosis.images, 8)
        if not audit.setup.diagnosis.batch_dependent:
            return Verdict("passed", "An image's answer does not depend on the rest of its batch.", images=images)
        return Verdict(
            "failed",
            "An image's answer depends on the other images in its batch, or the model fails on a batch of one. The "
            "attacks do not exploit that, and an attacker may. Use stored statistics in place of those of the batch.",
            "batch_dependent",
            images,
        )
