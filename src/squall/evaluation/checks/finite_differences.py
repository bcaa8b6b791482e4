"""Is the gradient true? Under a replayed draw, it must predict how the margin changes along random directions.

No gradient predicts a model whose steps jump, as the barrage's do. So the standard is how well the same differences
at another point nearby predict them: a gradient that falls short of that has missed a slope that is really there.
"""

from collections.abc import Sequence
from functools import cache, cached_property, lru_cache

import torch
from torch import Tensor

from squall.attacks.gradients import Backprop
from squall.attacks.task import Task
from squall.evaluation.checks.base import OWN_ATTACK, Audit, Check, Evidence, Verdict
from squall.evaluation.setup import Setup
from squall.losses import margin
from squall.runtime.calling import Model
from squall.runtime.seeding import derive, replaying

# A few directions show a sound gradient. Telling a jumpy model from a false gradient takes them all.
FIRST_DIRECTIONS, DIRECTIONS = 4, 12
# Adversarially trained networks, with and without noise, reach 0.95 and more. One that is half opaque reaches 0.9.
SOUND = 0.93
# From this on, a gradient that does as well as the repeated differences needs no more directions.
PLAIN_CORRELATION = 0.4
# Below this a gradient is of no use, however little the differences repeat.
LEAST_CORRELATION = 0.15
# What a true gradient may fall short of the repeatability by: where the differences repeat fully, and not at all.
SHORTFALL = (0.03, 0.18)
# A defence may be opaque under only some of its draws. This many, over all the images, meet one in three such.
DRAWS = 8


class Differences:
    """The changes of `model`'s margin between pairs of points that lie a radius apart, on the images of `parts`."""

    def __init__(self, parts: Sequence[Task], model: Model, seed: int) -> None:
        self.parts, self.model, self.seed = parts, model, seed
        self.draws = min(-(-DRAWS // len(parts)), FIRST_DIRECTIONS) if parts[0].random else 1
        self.change = cache(self.measure_change)
        self.gaps = lru_cache(1)(self.measure_gaps)  # most repairs meet only the first part
        # The mean correlation of the differences with those around another centre, once a gradient has called for it.
        self.repeatability: float | None = None

    def step(self, part: int, *name: object) -> Tensor:
        """A random step of half the radius."""
        task = self.parts[part]
        generator = torch.Generator().manual_seed(derive(self.seed, part, *name))
        noise = torch.randn(task.images.shape, generator=generator).to(task.images)
        return task.threat.radius / 2 * task.threat.direction(noise)

    def centre(self, part: int, centre: int) -> Tensor:
        return (self.parts[part].images + self.step(part, "centre", centre)).clamp(0, 1)

    def pair(self, part: int, centre: int, direction: int) -> tuple[Tensor, Tensor]:
        point, step = self.centre(part, centre), self.step(part, direction)
        return (point + step).clamp(0, 1), (point - step).clamp(0, 1)

    def measure_gaps(self, part: int) -> list[Tensor]:
        return [torch.sub(*self.pair(part, 0, direction)) for direction in range(DIRECTIONS)]

    def under_draw(self, model: Model, part: int, direction: int) -> Model:
        return replaying(derive(self.seed, "draw", part, direction % self.draws), model)

    @torch.no_grad()
    def measure_change(self, part: int, centre: int, direction: int) -> Tensor:
        model = self.under_draw(self.model, part, direction)
        ahead, behind = (self.parts[part].margin(model(point)) for point in self.pair(part, centre, direction))
        return (ahead - behind).nan_to_num(0.0, 0.0, 0.0)

    def actual(self, directions: int, centre: int = 0, parts: int | None = None) -> Tensor:
        """The changes on the first `parts`, `(N, directions)`."""
        chosen = range(len(self.parts))[:parts]
        return torch.cat([torch.stack([self.change(part, centre, n) for n in range(directions)], 1) for part in chosen])

    def predicted(self, substitute: Model, exact: bool = False, parts: int | None = None) -> Tensor:
        """The changes that the gradient of `substitute` predicts on the first `parts`, `(N, DIRECTIONS)`.

        If it is said to be `exact`, its logits are checked too.
        """
        rows = []
        for part, task in enumerate(self.parts[:parts]):
            centre, gradients = self.centre(part, 0), []
            for draw in range(self.draws):
                reading = Backprop(self.under_draw(substitute, part, draw), task.aim(margin))(centre, task.labels)
                gradients.append(reading.gradient)
                if exact and not part and not draw and not self.agrees(reading.logits):
                    raise ValueError("the repair changes the model's logits")
            changes = [(gradients[n % self.draws] * gap).sum((1, 2, 3)) for n, gap in enumerate(self.gaps(part))]
            rows.append(torch.stack(changes, 1))
        return torch.cat(rows).nan_to_num(0.0, 0.0, 0.0)

    @cached_property
    def first_logits(self) -> Tensor:
        with torch.no_grad():
            return self.under_draw(self.model, 0, 0)(self.centre(0, 0)).nan_to_num(0.0, 0.0, 0.0)

    def agrees(self, logits: Tensor) -> bool:
        """On most images, since a step that jumps may turn a last digit into a new answer."""
        error = (logits.nan_to_num(0.0, 0.0, 0.0) - self.first_logits).abs().amax(1)
        return bool(error.median() <= 1e-2 * self.first_logits.std())

    def is_sound(self, predicted: Tensor) -> bool:
        return bool(correlations(self.actual(FIRST_DIRECTIONS), predicted[:, :FIRST_DIRECTIONS]).nanmean() >= SOUND)

    def assess(self, predicted: Tensor) -> tuple[float, bool]:
        """The mean correlation of these predictions with the differences, and whether it shows a true gradient."""
        for directions in (FIRST_DIRECTIONS, DIRECTIONS):
            found = correlations(self.actual(directions), predicted[:, :directions])
            if (correlation := float(found.nanmean().nan_to_num(0.0))) >= SOUND:
                return correlation, True
            repeated = correlations(self.actual(directions), self.actual(directions, centre=1)).nan_to_num(0.0)
            shortfalls, self.repeatability = (repeated - found)[~found.isnan()], float(repeated.mean())
            if correlation >= PLAIN_CORRELATION and shortfalls.mean() <= 0:
                return correlation, True
        error = float(shortfalls.std()) / len(shortfalls) ** 0.5 if len(shortfalls) > 1 else 0.0
        allowed = SHORTFALL[1] + (SHORTFALL[0] - SHORTFALL[1]) * float(repeated.mean())
        return correlation, correlation >= LEAST_CORRELATION and float(shortfalls.mean()) <= allowed + 2 * error


def correlations(first: Tensor, second: Tensor) -> Tensor:
    """For each row; NaN where both are flat. Random directions have a mean of zero, so nothing is centred."""
    tiny = torch.finfo(first.dtype).tiny
    first, second = (rows / rows.abs().amax(1, keepdim=True).clamp_min(tiny) for rows in (first, second))
    return torch.cosine_similarity(first, second).where(first.any(1) | second.any(1), torch.nan)


class FiniteDifferences(Check[Evidence]):
    name = "finite_differences"

    def applies(self, setup: Setup) -> bool:
        return bool(setup.substitutes)

    def conclude(self, evidence: Evidence, audit: Audit) -> Verdict:
        diagnosis = audit.setup.diagnosis
        main = diagnosis.gradients[0]
        if main.correlation is None:
            cure = "Draw from torch, NumPy or `random`, or from a generator that the model keeps"
            return Verdict("skipped", f"No seed replays the model's draws, so no difference could be taken. {cure}.")
        which = "The model's own gradient" if main.own else f"The best gradient found ({main.name})"
        found = f"{which} has a correlation of {main.correlation:.2f} with finite differences"
        if diagnosis.repeatability is not None:
            found += f", and those have one of {diagnosis.repeatability:.2f} with others taken nearby"
        if main.verified:
            return Verdict("passed", f"{found}.", images=diagnosis.images)
        words = f"{found}. So it is not the model's true slope. {OWN_ATTACK}.{audit.repair_errors}"
        return Verdict("failed", words, "inexact_gradient", diagnosis.images)
