"""One batch to attack, and the ways of judging points that no lucky draw can sway."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from squall import losses
from squall.attacks.loop import Reading, Rule, Source, Walk, Watcher, ascend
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
    slack: float = 0.0
    room: int | None = None
    observer: Callable[[Tensor, Reading], None] | None = None
    index: Tensor | None = None

    @property
    def rows(self) -> Tensor:
        """Each image's place in the task that this one was taken from."""
        return torch.arange(len(self.images), device=self.images.device) if self.index is None else self.index

    @property
    def watchers(self) -> tuple[Watcher, ...]:
        observer, rows = self.observer, self.rows
        return () if observer is None else (lambda walk, reading: observer(rows[walk.index], reading),)

    def take(self, rows: Tensor) -> "Task":
        threat, index = self.threat.take(rows), self.rows[rows]
        return replace(self, images=self.images[rows], labels=self.labels[rows], threat=threat, index=index)

    def aim(self, loss: losses.Loss) -> losses.Loss:
        return losses.toward(loss) if self.targeted else loss

    def lead(self, logits: Tensor, labels: Tensor | None = None) -> Tensor:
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

    def leads(self, candidates: Sequence[Tensor], draws: int) -> Tensor:
        """Leads `(candidates, draws, N)`, on paired draws."""
        leads = [torch.stack(list(map(self.lead, answers))) for answers in self.paired(candidates, draws)]
        return torch.stack(leads).nan_to_num(1e9, 1e9, -1e9)  # an answer that is not finite counts as a mistake

    def best(self, candidates: Sequence[Tensor], draws: int) -> Tensor:
        """For each image, the candidate most likely to succeed; the earliest of equals."""
        if len(candidates) == 1:
            return candidates[0]
        return select(candidates, merit(self.leads(candidates, draws)))

    def ascend(
        self,
        source: Source,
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
        record = Record(self, stop)
        keep_best &= not self.random
        watchers: tuple[Watcher, ...] = (*self.watchers, record) if keep_best else self.watchers
        last = ascend(
            source, rule, self.threat, self.images, self.labels,
            steps=steps, start=start, watchers=watchers, memory=memory,
        )  # fmt: skip
        if not keep_best:
            return last
        return torch.where(per_image(self.lead(self.answers(last, 1)[0]) > record.lead), last, record.points)


class Record:
    """Watches a model that is not random, and keeps each image's best point."""

    def __init__(self, task: Task, stop: bool) -> None:
        self.task, self.stop = task, stop
        self.points = task.images.clone()
        self.lead = task.images.new_full((len(task.images),), -torch.inf)

    def __call__(self, walk: Walk, reading: Reading) -> Tensor | None:
        lead = self.task.lead(reading.logits, walk.labels).to(self.lead.dtype).nan_to_num(torch.inf)
        better = lead >= self.lead[walk.index]
        self.lead[walk.index[better]] = lead[better]
        self.points[walk.index[better]] = walk.point[better]
        return lead > self.task.slack if self.stop else None


def softened(leads: Tensor) -> Tensor:
    """Leads `(candidates, draws, N)` in units that make their sigmoid a smooth stand-in for success."""
    spread = leads.std(1).mean(0) if leads.shape[1] > 1 else torch.zeros_like(leads[0, 0])
    return leads / (spread / 2).clamp_min(1e-6 * leads.abs().amax((0, 1)) + 1e-30)


def merit(leads: Tensor) -> Tensor:
    """The smoothed log odds of success, `(candidates, N)`. They still rank candidates that always or never succeed."""
    if leads.shape[1] == 1:
        return leads[:, 0]
    scaled = softened(leads)
    return torch.nn.functional.logsigmoid(scaled).logsumexp(1) - torch.nn.functional.logsigmoid(-scaled).logsumexp(1)


def select(candidates: Sequence[Tensor], merits: Tensor) -> Tensor:
    """Each image from the candidate with the greatest merit."""
    return torch.stack(list(candidates))[merits.argmax(0), torch.arange(merits.shape[1], device=merits.device)]
