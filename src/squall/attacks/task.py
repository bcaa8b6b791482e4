"""One batch to attack, and the ways of judging points that no lucky draw can sway."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from squall import losses
from squall.attacks.loop import Callback, GradientSource, Reading, Rule, Walk, ascend
from squall.core.threats import Threat, per_image
from squall.runtime.calling import Model
from squall.runtime.seeding import fresh_seed, replaying


@dataclass(frozen=True)
class Task:
    """Checked `images` `(N, C, H, W)` and `labels` `(N,)`, which are the targets when `targeted`.

    random: whether calls of `model` differ.
    slack: how far `model`'s margins may be from those of the model that it stands in for.
    room: the most images that one call may take, if that is not the usual for their size.
    observer: sees every reading, with the `rows` of the images that it is for.
    """

    model: Model
    images: Tensor
    labels: Tensor
    threat: Threat
    targeted: bool = False
    random: bool = True
    tolerance: float = 0.0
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
        threat, index = self.threat.take(rows), self.rows[rows]
        return replace(self, images=self.images[rows], labels=self.labels[rows], threat=threat, index=index)

    def aim(self, loss: losses.Loss) -> losses.Loss:
        return losses.toward(loss) if self.targeted else loss

    def margin(self, logits: Tensor, labels: Tensor | None = None) -> Tensor:
        """How far the attacker is ahead, `(N,)`. Positive means success."""
        return self.aim(losses.margin)(logits, self.labels if labels is None else labels)

    @torch.no_grad()
    def answers(self, points: Tensor, draws: int) -> Tensor:
        """Logits `(draws, N, classes)`, from one call only if the model is not random."""
        return torch.stack([self.model(points) for _ in range(draws if self.random else 1)])

    def paired(self, candidates: Sequence[Tensor], draws: int) -> Iterator[Tensor]:
        """Each candidate's `answers`. All meet the same fresh draws, so that they compare sharply."""
        answers = replaying(fresh_seed(), self.answers)
        return (answers(points, draws) for points in candidates)

    def margins(self, candidates: Sequence[Tensor], draws: int) -> Tensor:
        """Leads `(candidates, draws, N)`, on paired draws."""
        margins = [torch.stack(list(map(self.margin, answers))) for answers in self.paired(candidates, draws)]
        return torch.stack(margins).nan_to_num(1e9, 1e9, -1e9)  # an answer that is not finite counts as a mistake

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

        Any other gets the best points seen and, with `stop`, spends no more passes on an image that has fallen.
        """
        record = BestSoFar(self, stop)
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
    """Watches a model that is not random, and keeps each image's best point."""

    def __init__(self, task: Task, stop: bool) -> None:
        self.task, self.stop = task, stop
        self.points = task.images.clone()
        self.margin = task.images.new_full((len(task.images),), -torch.inf)

    def __call__(self, walk: Walk, reading: Reading) -> Tensor | None:
        margin = self.task.margin(reading.logits, walk.labels).to(self.margin.dtype).nan_to_num(torch.inf)
        better = margin >= self.margin[walk.index]
        self.margin[walk.index[better]] = margin[better]
        self.points[walk.index[better]] = walk.point[better]
        return margin > self.task.tolerance if self.stop else None


def softened(margins: Tensor) -> Tensor:
    """Leads `(candidates, draws, N)` in units that make their sigmoid a smooth stand-in for success."""
    spread = margins.std(1).mean(0) if margins.shape[1] > 1 else torch.zeros_like(margins[0, 0])
    return margins / (spread / 2).clamp_min(1e-6 * margins.abs().amax((0, 1)) + 1e-30)


def success_odds(margins: Tensor) -> Tensor:
    """The smoothed log odds of success, `(candidates, N)`. They still rank candidates that always or never succeed."""
    if margins.shape[1] == 1:
        return margins[:, 0]
    scaled = softened(margins)
    return torch.nn.functional.logsigmoid(scaled).logsumexp(1) - torch.nn.functional.logsigmoid(-scaled).logsumexp(1)


def select(candidates: Sequence[Tensor], odds: Tensor) -> Tensor:
    """Each image from the candidate with the greatest merit."""
    return torch.stack(list(candidates))[odds.argmax(0), torch.arange(odds.shape[1], device=odds.device)]
