"""Attacks that look for the nearest mistake in L2, however far it is."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from squall.attacks.base import Attack
from squall.attacks.gradients import Backprop
from squall.attacks.loop import Reading, Walk, ascend
from squall.attacks.rules import adam, cosine, from_tanh, to_tanh
from squall.attacks.task import Task, select
from squall.core.errors import InputError
from squall.core.threats import L2, Linf, lengths, per_image, unit
from squall.core.validation import at_least, positive

ANYWHERE = Linf(1.0)
VERIFY_DRAWS = 32
VERIFY_ROUNDS = 12


class Nearest:
    """Keeps each image's nearest mistake. Of a random model it keeps the latest, as the nearest was a lucky one."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.points = task.images.clone()
        self.distance = task.images.new_full((len(task.images),), torch.inf)

    def misclassified(self, walk: Walk, reading: Reading) -> Tensor:
        return self.task.margin(reading.logits, walk.labels) > self.task.tolerance

    def __call__(self, walk: Walk, reading: Reading) -> None:
        distance = lengths(walk.point - walk.origin)
        keep = self.misclassified(walk, reading) & ((distance < self.distance[walk.index]) | self.task.random)
        self.points[walk.index[keep]], self.distance[walk.index[keep]] = walk.point[keep], distance[keep]

    def verified(self) -> tuple[Tensor, Tensor]:
        """The points and their distances. A random model must err on most fresh draws, or the point moves outward."""
        if not self.task.random:
            return self.points, self.distance
        rows = self.distance.isfinite().nonzero()[:, 0]
        for _ in range(VERIFY_ROUNDS):
            if len(rows):
                mistakes = (self.task.take(rows).margins([self.points[rows]], VERIFY_DRAWS)[0] > 0).sum(0)
                rows = rows[mistakes < VERIFY_DRAWS / 2 + VERIFY_DRAWS**0.5 / 2]
                self.points[rows] = self.task.images[rows].lerp(self.points[rows], 1.1).clamp(0, 1)
        self.distance[rows] = torch.inf
        return self.points, torch.where(self.distance.isfinite(), lengths(self.points - self.task.images), torch.inf)


@dataclass(frozen=True)
class LeastDistance(Attack):
    """Called with an L2 threat, it cuts what it finds to that radius. `nearest` gives it whole."""

    def nearest(
        self, model: nn.Module, images: Any, labels: Any, *, targets: Any = None, seed: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The nearest mistakes found, and their L2 distances `(N,)`: infinite where none was found."""
        with self.task(model, images, labels, ANYWHERE, targets, seed) as task:
            points, distance = self.least(task)
        device = torch.as_tensor(images).device
        return points.to(device), distance.to(device)

    def least(self, task: Task) -> tuple[Tensor, Tensor]:
        """`nearest` for a checked task."""
        runs = []
        for _ in range(self.restarts):
            record = Nearest(self.with_surrogate_gradient(task))
            self.search(record.task, record)
            runs.append(record.verified())
        distances = torch.stack([distance for _, distance in runs])
        return select([points for points, _ in runs], -distances), distances.amin(0)

    def within(self, task: Task) -> tuple[Tensor, Tensor]:
        """The nearest mistakes brought to the task's radius, and their distances before that."""
        if not isinstance(task.threat, L2):
            raise InputError(
                f"{type(self).__name__} measures L2 distances; use an L2 threat, or another attack, such as PGD"
            )
        points, distance = self.least(task)
        if task.random:  # the nearest mistake still leaves nearly half of the calls right
            points = task.images + task.threat.radius * unit(points - task.images)
        return task.threat.project(points, task.images), distance

    def climb(self, task: Task) -> Tensor:
        return replace(self, restarts=1, surrogate=None).within(task)[0]

    @abstractmethod
    def search(self, task: Task, record: Nearest) -> None:
        """Show `record` points ever nearer to the boundary."""


@dataclass(frozen=True)
class DDN(LeastDistance):
    """Follows the gradient on a sphere that shrinks by `gamma` after a mistake and else grows (Rony et al., 2019).

    The original also rounds to 256 levels; an audit does that for every attack when it exports PNG files.
    """

    _: KW_ONLY
    gamma: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        positive(gamma=self.gamma)

    def search(self, task: Task, record: Nearest) -> None:
        def rule(walk: Walk, reading: Reading) -> Tensor:
            change = torch.where(record.misclassified(walk, reading), 1 - self.gamma, 1 + self.gamma)
            radius = walk.memory["radius"] = (walk.memory["radius"] * change).clamp_max(walk.origin[0].numel() ** 0.5)
            size = 0.01 + 0.99 * cosine(walk.progress)
            return walk.origin + per_image(radius) * unit(walk.point - walk.origin + size * unit(reading.gradient))

        ascend(
            Backprop(task.model, task.aim(self.loss), self.draws), rule, ANYWHERE, task.images, task.labels,
            steps=self.steps, start=task.images, callbacks=(*task.callbacks, record),
            memory={"radius": torch.ones_like(record.distance)},
        )  # fmt: skip


@dataclass(frozen=True)
class CW(LeastDistance):
    """Adam on the squared distance plus `c` times the hinge of the loss (Carlini and Wagner, 2017).

    Each of the `rounds` takes up to `steps` steps, and then revises each image's `c`, which starts at `weight`.
    """

    steps: int = 200
    _: KW_ONLY
    rounds: int = 7
    step_size: float = 0.01
    weight: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1, rounds=self.rounds)
        positive(step_size=self.step_size, weight=self.weight)

    @property
    def passes(self) -> int:
        return super().passes * self.rounds

    def search(self, task: Task, record: Nearest) -> None:
        weight = torch.full_like(record.distance, self.weight)
        too_low, enough = torch.zeros_like(weight), torch.full_like(weight, torch.inf)
        for _ in range(self.rounds):
            won = self.round(task, record, weight)
            too_low, enough = torch.where(won, too_low, weight), torch.where(won, weight, enough)
            weight = torch.where(enough.isfinite(), (too_low + enough) / 2, 10 * weight)

    def round(self, task: Task, record: Nearest, weight: Tensor) -> Tensor:
        """Minimise at these weights. Returns whether each image got to a mistake."""
        wins, checked = torch.zeros_like(weight), torch.full_like(weight, torch.inf)

        def rule(walk: Walk, reading: Reading) -> Tensor:
            pull = per_image(weight[walk.index] * ~record.misclassified(walk, reading)) * reading.gradient
            slope = (pull - 2 * (walk.point - walk.origin)) * 2 * walk.point * (1 - walk.point)
            walk.memory["tanh"] = walk.memory["tanh"] + self.step_size * adam(walk, slope)
            return from_tanh(walk.memory["tanh"])

        def stalled(walk: Walk, reading: Reading) -> Tensor | None:
            wins[walk.index] += record.misclassified(walk, reading)
            if task.random or task.whole_batch or walk.step % max(self.steps // 10, 20):
                return None
            cost = lengths(walk.point - walk.origin).square() + weight[walk.index] * (-reading.loss).clamp_min(0)
            stuck = cost >= 0.9999 * checked[walk.index]
            checked[walk.index] = cost.to(checked.dtype)
            return stuck

        values = to_tanh(task.images)
        ascend(
            Backprop(task.model, task.aim(self.loss), self.draws), rule, ANYWHERE, task.images, task.labels,
            steps=self.steps, start=from_tanh(values), callbacks=(*task.callbacks, record, stalled),
            memory={"tanh": values},
        )  # fmt: skip
        # A random model errs now and then at any distance, so there it takes half of the steps to count.
        return wins > (self.steps / 2 if task.random else 0)
