"""One batch to attack, and ways to compare adversarial images that do not depend on a lucky draw."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from squall import losses
from squall.attacks.loop import Callback, GradientSource, Reading, Rule, Walk, ascend
from squall.core.goals import Goal
from squall.core.threats import Threat, per_image
from squall.runtime.calling import Model
from squall.runtime.seeding import fresh_seed, replaying

# The margin of an answer that is not finite, which counts as a mistake.
NOT_FINITE = 1e9


@dataclass(frozen=True)
class Task:
    """Checked `images` `(N, C, H, W)` and `labels` `(N,)`, which are the target classes if the goal is targeted.

    Attributes:
        model: The function to attack: the user's model, or a substitute for it.
        random: Whether calls of `model` differ.
        tolerance: The margin in `model` from which an image is sure to be misclassified by the user's model.
        whole_batch: An image's answer depends on its row or on the other images, so every call gets the whole batch.
        max_batch: The most images that one call may take, if that is not the usual for their size.
        on_reading: Called with the `rows` that are still under attack, and their reading, at every step.
    """

    model: Model
    images: Tensor
    labels: Tensor
    threat: Threat
    goal: Goal = field(default_factory=Goal)
    random: bool = True
    tolerance: float = 0.0
    whole_batch: bool = False
    max_batch: int | None = None
    on_reading: Callable[[Tensor, Reading], None] | None = None
    index: Tensor | None = None

    @property
    def rows(self) -> Tensor:
        """Each image's place in the task that this one was taken from."""
        return torch.arange(len(self.images), device=self.images.device) if self.index is None else self.index

    @property
    def callbacks(self) -> tuple[Callback, ...]:
        on_reading, rows = self.on_reading, self.rows
        return () if on_reading is None else (lambda walk, reading: on_reading(rows[walk.index], reading),)

    def take(self, rows: Tensor) -> "Task":
        """The task on these of its images."""

        def in_place(points: Tensor) -> Tensor:
            return self.model(self.images.index_copy(0, rows, points))[rows]

        return replace(
            self,
            model=in_place if self.whole_batch else self.model,
            images=self.images[rows],
            labels=self.labels[rows],
            threat=self.threat.take(rows),
            index=self.rows[rows],
        )

    def aim(self, loss: losses.Loss) -> losses.Loss:
        """`loss` in the form that rises toward the task's goal."""
        return self.goal.aim(loss)

    def margin(self, logits: Tensor, labels: Tensor | None = None) -> Tensor:
        """Positive where the attacker has reached the goal, `(N,)`."""
        return self.goal.margin(logits, self.labels if labels is None else labels)

    @torch.no_grad()
    def answers(self, points: Tensor, draws: int) -> Tensor:
        """Logits `(draws, N, classes)`, from one call only if the model is not random."""
        return torch.stack([self.model(points) for _ in range(draws if self.random else 1)])

    def paired(self, candidates: Sequence[Tensor], draws: int) -> Iterator[Tensor]:
        """Each candidate's `answers`. All meet the same fresh draws, so that they compare sharply."""
        answers = replaying(fresh_seed(), self.answers)
        return (answers(points, draws) for points in candidates)

    def margins(self, candidates: Sequence[Tensor], draws: int) -> Tensor:
        """Margins `(candidates, draws, N)`, on paired draws."""
        margins = [torch.stack(list(map(self.margin, answers))) for answers in self.paired(candidates, draws)]
        return torch.stack(margins).nan_to_num(NOT_FINITE, NOT_FINITE, -NOT_FINITE)

    def best(self, candidates: Sequence[Tensor], draws: int) -> Tensor:
        """For each image, the candidate most likely to succeed; the earliest of equals."""
        if len(candidates) == 1:
            return candidates[0]
        return select(candidates, success_odds(self.margins(candidates, draws)))

    def ascend(
        self,
        source: GradientSource,
        rule: Rule,
        steps: int,
        start: Tensor | None = None,
        *,
        keep_best: bool = True,
        stop: bool = False,
        memory: dict[str, Tensor] | None = None,
    ) -> Tensor:
        """Run the attack loop. A random model gets the last points, since its best-looking ones were lucky.

        Any other gets the best points seen and, with `stop`, spends no more passes on a misclassified image.
        """
        record = BestSoFar(self, stop and not self.whole_batch)
        keep_best &= not self.random
        callbacks: tuple[Callback, ...] = (*self.callbacks, record) if keep_best else self.callbacks
        last = ascend(
            source, rule, self.threat, self.images, self.labels,
            steps=steps, start=start, callbacks=callbacks, memory=memory,
        )  # fmt: skip
        if not keep_best:
            return last
        return torch.where(per_image(self.margin(self.answers(last, 1)[0]) > record.margin), last, record.points)


class BestSoFar:
    """A callback for a model that is not random, which keeps each image's best point."""

    def __init__(self, task: Task, stop: bool) -> None:
        self.task, self.stop = task, stop
        self.points = task.images.clone()
        self.margin = task.images.new_full((len(task.images),), -torch.inf)

    def __call__(self, walk: Walk, reading: Reading) -> Tensor | None:
        margin = self.task.margin(reading.logits, walk.labels).to(self.margin.dtype).nan_to_num(torch.inf)
        better = margin >= self.margin[walk.index]
        self.margin[walk.index] = margin = margin.where(better, self.margin[walk.index])
        self.points[walk.index] = walk.point.where(per_image(better), self.points[walk.index])
        return margin > self.task.tolerance if self.stop else None


def mean_and_deviation(margins: Tensor) -> tuple[Tensor, Tensor]:
    """Over the draws of margins `(draws, N)`."""
    return margins.mean(0), margins.std(0, correction=min(1, len(margins) - 1))


def softened(margins: Tensor) -> Tensor:
    """Margins `(candidates, draws, N)` in units that make their sigmoid a smooth measure of success."""
    spread = margins.std(1).mean(0) if margins.shape[1] > 1 else torch.zeros_like(margins[0, 0])
    return margins / (spread / 2).clamp_min(1e-6 * margins.abs().amax((0, 1)) + 1e-30)


def success_odds(margins: Tensor) -> Tensor:
    """The smoothed log odds of success, `(candidates, N)`. They still rank candidates that always or never succeed."""
    if margins.shape[1] == 1:
        return margins[:, 0]
    scaled = softened(margins)
    return torch.nn.functional.logsigmoid(scaled).logsumexp(1) - torch.nn.functional.logsigmoid(-scaled).logsumexp(1)


def select(candidates: Sequence[Tensor], odds: Tensor) -> Tensor:
    """Each image from the candidate with the greatest odds."""
    return torch.stack(list(candidates))[odds.argmax(0), torch.arange(odds.shape[1], device=odds.device)]
