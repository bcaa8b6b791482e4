"""The audit's own attack. It spends its passes on steps rather than draws, and on the images that are undecided.

benchmarks/ablation.py measures what each constant here is worth.
"""

from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from squall import losses
from squall.attacks.base import Attack
from squall.attacks.gradients import Backprop
from squall.attacks.rules import Momentum
from squall.attacks.task import Task, mean_and_deviation, select, success_odds
from squall.core.validation import positive

# The first round, and each trial of a target class. Shorter ones let more classes be tried.
FIRST_STEPS = 10
# A large budget makes the first round longer: it is at least the budget over this, about five doublings.
FIRST_SHARE = 25
# The draws that measure a margin after each round.
LOOK_DRAWS = 4
# The wrong classes that are tried one by one, and the share of the budget that this may take. A random model needs
# more of it for averaging.
MOST_TARGET_CLASSES = 9
TARGET_SHARE = {"random": 0.2, "fixed": 0.6}
# An image is decided when its margin is this many deviations from zero.
SURE = 3
# Below this coherence a few draws have gradients far larger than the rest, so gradients are compressed.
LOW_COHERENCE = 0.3
# The momentum's decay. On a random model it grows, so that the sum spans the last 1 / MEMORY of the steps so far.
DECAY, MEMORY = 0.6, 2.5
# The soft maximum over the wrong classes starts at this share of the logits' deviation, and cools by this each round.
TEMPERATURE, COOLING = 0.1, 2
# Draws count for less beyond one deviation from the boundary, or beyond this share of the mean margin if that is more.
WEIGHT_WIDTH = 0.5
# Further rounds are taken to add at most this many times the last round's gain.
HEADROOM = 2
# Rounds stop doubling at this many times the budget, where a few images would otherwise take all that is left.
LONGEST = 4


@dataclass(frozen=True)
class Gust(Attack):
    """Momentum on the margin in rounds of doubling length, each on the images whose outcome is still undecided.

    Attributes:
        steps: The budget, in steps an image on average. Decided images leave their share to the others.
        loss: Replaces the margin in every round.
        coherence: The share of one draw's squared gradient that is signal, if known. Where it is low, large gradients
            are compressed.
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

    Attributes:
        points: The best images so far.
        earlier: The same before the last round.
        steps: How many each image has had; and `spent`, their sum.
        headroom: How much margin further rounds might still add.
        clean_accuracy: The share of calls that the attacker does not win on the clean images.
    """

    def __init__(self, task: Task, gust: Gust) -> None:
        self.task, self.gust = task, gust
        self.points, self.earlier = task.images.clone(), task.images.clone()
        self.velocity = torch.zeros_like(task.images)
        answers = task.answers(task.images, LOOK_DRAWS).nan_to_num(0.0, 0.0, 0.0)
        self.clean_logits = answers.mean(0)
        margins = torch.stack([task.margin(logits) for logits in answers])
        self.margin, self.spread = mean_and_deviation(margins)
        self.clean_accuracy = float((margins <= 0).float().mean())
        self.headroom = torch.full_like(self.margin, torch.inf)
        self.steps = torch.zeros_like(self.margin)
        self.length = self.rounds = self.spent = 0
        # A soft maximum over the wrong classes lets the easiest emerge before the attack commits to one.
        self.temperature = max(float(self.noise.median()), TEMPERATURE * float(answers.std(2).median()), 1e-20)

    @property
    def noise(self) -> Tensor:
        """Each margin's deviation. A few draws can understate it, so it is no less than that of a typical image."""
        return self.spread.clamp_min(self.spread.median())

    @property
    def is_open(self) -> Tensor:
        """Whether each image is neither surely misclassified nor out of reach."""
        doubt = SURE * self.noise + self.task.tolerance
        return (self.margin <= doubt) & (self.margin + self.headroom + doubt >= 0)

    @property
    def undecided(self) -> Tensor:
        """The rows of those images."""
        undecided = self.is_open
        # Where every call takes the whole batch, a decided image has no passes to leave to the others.
        return (undecided.any().expand_as(undecided) if self.task.whole_batch else undecided).nonzero()[:, 0]

    def spend(self, steps: int) -> None:
        """Take about `steps` more steps an image, or fewer if all are decided first."""
        budget = self.spent + steps * len(self.steps)
        if not self.length:
            self.length = min(steps, max(FIRST_STEPS, steps // FIRST_SHARE))
            # A few draws cannot show that a random model always errs, so there every image gets this round.
            everyone = torch.arange(len(self.margin), device=self.margin.device)
            self.refine(everyone if self.task.random else self.undecided, self.length)
            self.try_target_classes(budget * TARGET_SHARE["random" if self.task.random else "fixed"])
        while len(rows := self.undecided):
            affordable = (budget - self.spent) // len(rows)
            if affordable < max(self.length // 2, 1) or self.length > LONGEST * steps:
                return
            # The last round is about half of the whole, so that its gain tells what as many steps again might bring.
            last = affordable < 3 * self.length
            self.length = affordable if last else min(2 * self.length, (affordable - self.length) // 2)
            self.temperature /= COOLING
            self.refine(rows, self.length)

    def refine(self, rows: Tensor, steps: int) -> None:
        """One round on these images, from where they are."""
        self.earlier = self.points.clone()
        if not len(rows):
            return
        task, loss = self.task.take(rows), self.loss(rows)
        self.rounds += 1
        memory = {"velocity": self.velocity[rows]} if task.random else {}
        decay = max(DECAY, 1 - MEMORY / (float(self.steps[rows].max()) + steps)) if task.random else DECAY
        source = Backprop(task.model, loss, self.gust.draws)
        self.points[rows] = task.ascend(source, self.rule(decay), steps, self.points[rows], stop=True, memory=memory)
        self.count(rows, steps)
        if task.random:
            self.velocity[rows] = memory["velocity"]
        margins = task.margins([self.points[rows]], LOOK_DRAWS)[0]
        margin, self.spread[rows] = mean_and_deviation(margins)
        gain = (margin - self.margin[rows]).clamp_min(0)
        self.headroom[rows] = HEADROOM * gain.clamp_min(gain.median())
        self.margin[rows] = margin

    def count(self, rows: Tensor, steps: int) -> None:
        self.steps[rows] += steps
        self.spent += steps * len(rows)

    def rule(self, decay: float) -> Momentum:
        return Momentum(decay, compress=self.gust.coherence < LOW_COHERENCE)

    def loss(self, rows: Tensor) -> losses.Loss:
        if self.gust.loss is not losses.margin:
            return self.task.aim(self.gust.loss)
        temperature = self.temperature
        margin = self.task.aim(lambda logits, labels: temperature * losses.soft_margin(logits / temperature, labels))
        if not self.rounds or not self.task.random:
            return margin
        # Only draws near the boundary can change sides, so they count most. The slope there is that of the margin.
        width = torch.maximum(self.noise[rows], WEIGHT_WIDTH * self.margin[rows].abs()).clamp_min(1e-20)
        return lambda logits, labels: 4 * width * torch.sigmoid(margin(logits, labels) / width)

    def try_target_classes(self, budget: float) -> None:
        """Aim at each likely wrong class in turn, since the nearest at the start is not always the easiest to reach."""
        if self.gust.loss is not losses.margin:
            return
        for classes in self.task.goal.wrong_classes(self.clean_logits, self.task.labels, MOST_TARGET_CLASSES).T:
            rows = (
                self.undecided if self.task.whole_batch else (self.is_open & (self.margin < self.noise)).nonzero()[:, 0]
            )
            budget -= len(rows) * self.length
            if budget < 0 or not len(rows):
                return
            self.try_targets(rows, classes[rows])

    def try_targets(self, rows: Tensor, classes: Tensor) -> None:
        """A short attack toward these target `classes`, kept for the images where it does better."""

        def toward_target(logits: Tensor, labels: Tensor) -> Tensor:
            return losses.pick(logits, classes) - losses.pick(logits, labels)

        task = replace(self.task.take(rows), on_reading=None)  # a trial is not the attack's progress
        memory: dict[str, Tensor] = {}
        source, rule = Backprop(task.model, toward_target), self.rule(DECAY)
        candidates = self.points[rows], task.ascend(source, rule, self.length, task.images, memory=memory)
        margins = task.margins(candidates, LOOK_DRAWS)
        odds = success_odds(margins)
        self.points[rows] = select(candidates, odds)
        self.velocity[rows] = select((self.velocity[rows], memory["velocity"]), odds)
        self.margin[rows] = select(tuple(margins.mean(1)), odds)
        self.count(rows, self.length)
