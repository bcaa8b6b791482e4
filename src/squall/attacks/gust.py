"""The audit's own attack. It spends its passes on steps rather than draws, and on the images that are still open."""

from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from squall import losses
from squall.attacks.base import Attack
from squall.attacks.gradients import Backprop
from squall.attacks.rules import Momentum
from squall.attacks.task import Task, select, success_odds
from squall.core.validation import positive

FIRST_STEPS = 10
LOOK_DRAWS = 4
MOST_TARGET_CLASSES = 9
# An image is settled when its lead is this many deviations from zero.
SURE = 3
LOW_COHERENCE = 0.3


@dataclass(frozen=True)
class Gust(Attack):
    """Momentum on the margin in rounds of doubling length, each on the images whose outcome is still open.

    steps: the budget, in steps an image on average. Settled images leave their share to the others.
    loss: replaces the margin in every round.
    coherence: the share of one draw's squared gradient that is signal, if known. Where it is low, the first round is
        longer and large gradients are compressed.
    """

    steps: int = 90
    _: KW_ONLY
    coherence: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        positive(coherence=self.coherence)

    def climb(self, task: Task) -> Tensor:
        run = GustRun(task, self)
        run.spend(self.steps)
        return run.points


class GustRun:
    """A Gust under way. `spend` may be called again to go further.

    points: the best images so far. earlier: the same before the last round. steps: what each image has had.
    resisting: the share of calls that the attacker does not win on the clean images.
    """

    def __init__(self, task: Task, gust: Gust) -> None:
        self.task, self.gust = task, gust
        self.points, self.earlier = task.images.clone(), task.images.clone()
        self.velocity = torch.zeros_like(task.images)
        answers = task.answers(task.images, LOOK_DRAWS).nan_to_num(0.0, 0.0, 0.0)
        self.clean_logits = answers.mean(0)
        margins = torch.stack([task.margin(logits) for logits in answers])
        self.margin, self.spread = self.summary(margins)
        self.resisting = float((margins <= 0).float().mean())
        self.clean_margin = self.margin.clone()
        self.headroom = torch.full_like(self.margin, torch.inf)  # how much more lead further rounds might find
        self.steps = torch.zeros_like(self.margin)
        self.length = self.rounds = 0
        # A soft maximum over the rivals lets the easiest emerge before the attack commits to one.
        self.temperature = max(float(self.noise.median()), 0.1 * float(answers.std(2).median()), 1e-20)

    @property
    def noise(self) -> Tensor:
        """Each lead's deviation. A few draws can understate it, so it is no less than that of a typical image."""
        return self.spread.clamp_min(self.spread.median())

    @property
    def open(self) -> Tensor:
        """The rows of the images that are neither surely fallen nor out of reach."""
        doubt = SURE * self.noise + self.task.tolerance
        return ((self.margin <= doubt) & (self.margin + self.headroom + doubt >= 0)).nonzero()[:, 0]

    def spend(self, steps: int) -> None:
        """Take about `steps` more steps an image, or fewer if all are settled first."""
        goal = float(self.steps.sum()) + steps * len(self.steps)
        if not self.length:
            self.length = min(steps, max(FIRST_STEPS, steps // 25, min(int(1 / self.gust.coherence), steps // 3)))
            # A few draws cannot show that a random model always errs, so there every image gets this round.
            self.refine(
                torch.arange(len(self.margin), device=self.margin.device) if self.task.random else self.open,
                self.length,
            )
            self.try_target_classes(goal * (0.2 if self.task.random else 0.6))
        while len(rows := self.open):
            affordable = int(goal - float(self.steps.sum())) // len(rows)
            if affordable < max(self.length // 2, 1) or self.length > 4 * steps:
                return
            # The last round is about half of the whole, so that its gain tells what as many steps again might bring.
            last = affordable < 3 * self.length
            self.length = affordable if last else min(2 * self.length, (affordable - self.length) // 2)
            self.temperature /= 2
            self.refine(rows, self.length)

    def refine(self, rows: Tensor, steps: int) -> None:
        """One round on these images, from where they are."""
        self.earlier = self.points.clone()
        if not len(rows):
            return
        task, loss = self.task.take(rows), self.loss(rows)
        self.rounds += 1
        memory = {"velocity": self.velocity[rows]} if task.random else {}
        decay = max(0.8, 1 - 2.5 / (float(self.steps[rows].max()) + steps)) if task.random else 0.6
        source = Backprop(task.model, loss, self.gust.draws)
        self.points[rows] = task.ascend(
            source, self.momentum(decay), steps, self.points[rows], stop=True, memory=memory
        )
        self.steps[rows] += steps
        if task.random:
            self.velocity[rows] = memory["velocity"]
        margin, self.spread[rows] = self.summary(task.margins([self.points[rows]], LOOK_DRAWS + steps // 32)[0])
        gain, total = (margin - self.margin[rows]).clamp_min(0), (margin - self.clean_margin[rows]).clamp_min(0)
        self.headroom[rows] = 2 * gain.clamp_min(gain.median()) + 0.2 * total
        self.margin[rows] = margin

    def momentum(self, decay: float) -> Momentum:
        return Momentum(decay, compress=self.gust.coherence < LOW_COHERENCE)

    def loss(self, rows: Tensor) -> losses.Loss:
        if self.gust.loss is not losses.margin:
            return self.task.aim(self.gust.loss)
        temperature = self.temperature
        margin = self.task.aim(lambda logits, labels: temperature * losses.soft_margin(logits / temperature, labels))
        if not self.rounds or not self.task.random:
            return margin
        # Only draws near the boundary can change sides, so they count most.
        width = torch.maximum(self.noise[rows], self.margin[rows].abs() / 2).clamp_min(1e-20)
        return lambda logits, labels: 4 * width * torch.sigmoid(margin(logits, labels) / width)

    def try_target_classes(self, budget: float) -> None:
        """Aim at each likely wrong class in turn, since the nearest at the start is not always the easiest to reach."""
        if self.task.targeted or self.gust.loss is not losses.margin:
            return
        count = min(MOST_TARGET_CLASSES, self.clean_logits.shape[1] - 1)
        for classes in losses.without_label(self.clean_logits, self.task.labels).topk(count).indices.T:
            rows = self.open
            rows = rows[self.margin[rows] < self.noise[rows]]
            budget -= len(rows) * self.length
            if budget < 0 or not len(rows):
                return
            self.try_targets(rows, classes[rows])

    def try_targets(self, rows: Tensor, classes: Tensor) -> None:
        """A short climb toward these target `classes`, kept for the images where it does better."""
        task = replace(self.task.take(rows), on_reading=None)  # a trial is not the attack's progress
        source = Backprop(task.model, lambda logits, labels: losses.pick(logits, classes) - losses.pick(logits, labels))
        memory: dict[str, Tensor] = {}
        rule = self.momentum(0.8 if task.random else 0.6)
        candidates = self.points[rows], task.ascend(source, rule, self.length, task.images, memory=memory)
        margins = task.margins(candidates, LOOK_DRAWS)
        odds = success_odds(margins)
        self.points[rows] = select(candidates, odds)
        self.velocity[rows] = select((self.velocity[rows], memory["velocity"]), odds)
        self.margin[rows] = select(tuple(margins.mean(1)), odds)
        self.steps[rows] += self.length

    @staticmethod
    def summary(margins: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and deviation over draws of leads `(draws, N)`."""
        return margins.mean(0), margins.std(0, correction=min(1, len(margins) - 1))
