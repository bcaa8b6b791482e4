"""The search for adversarial images on one batch. Attacks offer candidates, and each image keeps its best."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from squall.attacks import Attack
from squall.attacks.gust import SURE
from squall.attacks.task import Task, mean_and_deviation
from squall.core.errors import InputError, error_words
from squall.evaluation.choice import FIRST_DRAWS, compare
from squall.evaluation.progress import ProgressLog
from squall.evaluation.setup import Setup, Substitute
from squall.results.diagnosis import Gradient
from squall.results.findings import AttackRun
from squall.runtime.calling import Counting, attempt

# Another attack wins an image if it adds this share to the margin that has been gained there so far. Runs of equally
# good attacks differ by less.
WINNING_SHARE = 0.2
# About one image in this many is left to a black-box attack.
WHOLE_BATCH_COST = 8


@dataclass(frozen=True)
class Best:
    """Each image's best `points` so far, with their margin's mean and deviation, and the clean image's margin."""

    points: Tensor
    margin: Tensor
    deviation: Tensor
    clean_margin: Tensor


@dataclass(frozen=True)
class Offer:
    """What came of an attack's candidates for some `rows` of the batch.

    Attributes:
        gradient: What the attack followed, if it had a gradient.
        gain: What each candidate added to the attacker's chance of success.
        won: Whether it did significantly better than the best before it.
    """

    run: AttackRun
    gradient: Gradient | None
    rows: Tensor
    gain: Tensor
    won: Tensor


@dataclass(frozen=True)
class MainAttack:
    """The main attack's `budget` in steps, and the accuracy that its last round and its extra rounds took, by image."""

    budget: int
    last_gain: Tensor
    extra_gain: Tensor


class Search:
    """Only `offer` changes the best images.

    Attributes:
        real: The task on the user's own model.
        offers: All that were made, in order.
        crashed: The names of the gradients under which an attack stopped with an error.
        strongest: The substitute whose attack has done best so far.
        main: Set once the main attack has run.
        moved: The images that some attack has changed.
        unmoved: Those that resisted and that no gradient changed.
        late_gain: What the last rounds against local optima added to the attacker's chance.
        for_vote: Images aimed at the majority vote, if a stage made any.
    """

    def __init__(self, setup: Setup, real: Task, best: Best | None = None, keep_clean: bool = True) -> None:
        """Without `keep_clean`, the first candidates replace the clean images even where they are worse."""
        self.setup, self.real = setup, real
        self.offers: list[Offer] = []
        self.crashed: set[str] = set()
        self.strongest = next(iter(setup.substitutes), setup.fast)
        self.main: MainAttack | None = None
        self.all_rows = torch.arange(len(real.images), device=real.images.device)
        self.moved = torch.zeros_like(real.labels, dtype=torch.bool)
        self.unmoved = torch.zeros_like(real.labels, dtype=torch.bool)
        self.for_vote: Tensor | None = None
        self.late_gain = real.images.new_zeros(len(real.images))
        # A random model needs many draws, and the fast copy's rounding is lost in its noise.
        sound = real.random and any(each.gradient.own and each.gradient.verified for each in setup.substitutes)
        self.selector = self.task(setup.fast) if sound else real
        if best is None:
            margin, deviation = mean_and_deviation(self.selector.margins([real.images], FIRST_DRAWS)[0])
            best = Best(real.images, margin, deviation, margin)
        self._best, self._keep_clean = best, keep_clean
        self.progress = ProgressLog(real, best.margin <= 0)

    @property
    def best(self) -> Best:
        return self._best

    def task(self, substitute: Substitute) -> Task:
        """The task on a substitute, for the whole batch."""
        return replace(
            self.real,
            model=substitute.call,
            random=substitute.random,
            tolerance=max(self.real.tolerance, substitute.tolerance),
            whole_batch=self.real.whole_batch and not substitute.gradient.inner,
            on_reading=None,
        )

    @property
    def queries(self) -> int:
        """For a black-box attack. Where every call takes the whole batch, each query costs that much more."""
        return self.setup.budget.queries // (WHOLE_BATCH_COST if self.real.whole_batch else 1)

    def remaining(self) -> Tensor:
        """The rows of the images that are not yet surely misclassified."""
        deviation = self.best.deviation.clamp_min(self.best.deviation.median())
        return (self.best.margin <= SURE * deviation + self.real.tolerance).nonzero()[:, 0]

    def attack(
        self, name: str, budget: str, attack: Attack | Callable[[Task], Tensor], on: Substitute, rows: Tensor
    ) -> tuple[Tensor, Offer]:
        """Run an attack on these rows of a substitute, and offer what it finds. Returns that, and the offer."""
        model = Counting(on.call)
        task = replace(self.task(on), model=model).take(rows)
        job = partial(attack.run if isinstance(attack, Attack) else attack, task) if len(rows) else lambda: task.images
        # A repair that worked at the first look may fail on other images or draws. The other attacks go on.
        found = job() if on.gradient.own else attempt(job)
        if isinstance(found, Exception):
            self.crashed.add(on.gradient.name)
            found, budget = self.best.points[rows], f"{budget}; stopped with {error_words(found)}"
            return found, self.offer(name, found, rows, budget=budget, passes=model.images, gradient=on.gradient)
        self.moved[rows] |= (found != task.images).flatten(1).any(1)
        return found, self.offer(name, found, rows, budget=budget, passes=model.images, gradient=on.gradient)

    def offer_left(self, name: str, candidates: Tensor, **notes: Any) -> Offer:
        """Offer those of a whole batch of candidates whose images are not yet surely misclassified."""
        rows = self.remaining()
        return self.offer(name, candidates[rows], rows, **notes)

    def offer(
        self,
        name: str,
        candidates: Tensor,
        rows: Tensor,
        *,
        budget: str = "",
        passes: int = 0,
        gradient: Gradient | None = None,
    ) -> Offer:
        """Keep those of the candidates for these rows that are better than the best so far."""
        best, images = self._best, self.real.images[rows]
        if candidates.shape != images.shape or not self.real.threat.contains(candidates, images).all():
            raise InputError(f"an attack left {self.real.threat} or the range [0, 1]; end it with threat.project")
        if not len(rows):
            return Offer(AttackRun(name, budget, 0, 0, 0), gradient, rows, best.margin[rows], rows > 0)

        found = compare(self.selector.take(rows), best.points[rows], candidates, self.setup.budget.choice_draws)
        if not (self._keep_clean or self.offers):
            found = replace(found, better=torch.ones_like(found.better))
        needed = WINNING_SHARE * (best.margin - best.clean_margin)[rows].abs() + self.selector.tolerance
        won = found.better & ((found.ahead > needed) | (found.gain > 0.5))
        self._best = replace(
            best,
            points=best.points.index_copy(0, rows[found.better], candidates[found.better].detach()),
            margin=best.margin.index_copy(0, rows, found.margin),
            deviation=best.deviation.index_copy(0, rows, found.deviation),
        )
        run = AttackRun(name, budget, len(rows), passes, int(found.better.sum()))
        self.offers.append(Offer(run, gradient, rows, found.gain, won))
        return self.offers[-1]
