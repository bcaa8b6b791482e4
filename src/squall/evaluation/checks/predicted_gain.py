"""Does the gradient, summed along the way from each image to its adversarial one, predict the margin gained?"""

from dataclasses import dataclass

import torch
from torch import Tensor

from squall import losses
from squall.attacks.gradients import Backprop
from squall.evaluation.checks.base import OWN_ATTACK, Audit, Check, Evidence, Verdict, exceeds
from squall.evaluation.search import Search
from squall.evaluation.setup import Setup
from squall.runtime.seeding import fresh_seed, replaying

# The gradient is read at this many points on the way, each under this many replayed draws.
STATIONS, DRAWS = 3, 2
# The lesser of the predicted and the real gain must be this share of the greater. It leaves room for
# curvature between the stations.
AGREEMENT = 0.6


@dataclass(frozen=True)
class MarginGains(Evidence):
    predicted: Tensor
    actual: Tensor


class PredictedGain(Check[MarginGains]):
    name = "predicted_gain"
    evidence = MarginGains
    sampled = True

    def applies(self, setup: Setup) -> bool:
        return bool(setup.substitutes)

    def measure(self, search: Search, rows: Tensor) -> MarginGains:
        task = search.task(search.setup.substitutes[0]).take(rows)
        offset = search.best.points[rows] - task.images
        source = replaying(fresh_seed(), Backprop(task.model, task.aim(losses.margin), DRAWS if task.random else 1))

        def read(share: float) -> tuple[Tensor, Tensor]:
            reading = source(task.images + share * offset, task.labels)
            return reading.loss, (reading.gradient * offset).sum((1, 2, 3))

        slopes = [read((station + 0.5) / STATIONS)[1] for station in range(STATIONS)]
        return MarginGains(torch.stack(slopes).mean(0), read(1)[0] - read(0)[0])

    def conclude(self, evidence: MarginGains, audit: Audit) -> Verdict:
        finite = (evidence.predicted + evidence.actual).isfinite()
        predicted, actual = evidence.predicted[finite], evidence.actual[finite]
        found = f"The gradient predicted {predicted.mean():.3g} of margin, and the attack gained {actual.mean():.3g}"
        if exceeds(AGREEMENT * predicted - actual, 0) or exceeds(AGREEMENT * actual - predicted, 0):
            return Verdict("failed", f"{found}. So it is not the model's true slope. {OWN_ATTACK}.", "inexact_gradient")
        return Verdict("passed", f"{found}.")
