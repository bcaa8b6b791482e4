"""One epoch of training, and its validation."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from squall.attacks.gradients import Backprop
from squall.attacks.loop import ascend
from squall.attacks.rules import Steepest
from squall.core.errors import InputError
from squall.defenses.noise import noises_in
from squall.losses import cross_entropy
from squall.runtime.fast import Plan
from squall.runtime.processes import ProcessGroup
from squall.runtime.seeding import seeded
from squall.training.average import Average
from squall.training.job import Job
from squall.training.learner import Learner, choose_plan
from squall.training.loader import DataDigests, Loader, augment, split
from squall.training.objectives import OBJECTIVES
from squall.training.optimizers import learning_rate, make_optimizer
from squall.training.recipe import Recipe
from squall.training.state import State

LOSS_CHECK_STEPS = 100
DIVERGED_LOSS = 1e4
GUARD_STEPS = 5


class Trainer:
    """A job's model with all that trains it. Each epoch seeds its own draws, apart on each process."""

    def __init__(
        self,
        job: Job,
        recipe: Recipe,
        group: ProcessGroup,
        seed: int,
        limit: int | None = None,
        plan: Plan | None = None,
    ) -> None:
        self.recipe, self.group, self.seed = recipe, group, seed
        self.model = job.model.to(group.device)
        parts = split(job.dataset.count, recipe.validation, limit, seed)
        self.size = min(recipe.batch_size, len(parts[0])) // group.size  # of one process's share of a batch
        if self.size < 2:
            raise InputError(
                f"{len(parts[0])} training images at batch_size={recipe.batch_size} leave fewer than 2 a step for each"
                f" of {group.size} processes; give more images or a larger batch_size"
            )
        self.steps = len(parts[0]) // (self.size * group.size)
        self.training, self.validation = (
            Loader(job.dataset, rows, job.architecture.outputs, group.device) for rows in parts
        )

        self.data = DataDigests.of(self.training, self.validation, self.size)

        first = next(self.training.batches(torch.arange(self.size), self.size)).images
        passes = 1 if recipe.objective in ("clean", "adapt") else 1 + recipe.steps * recipe.draws
        pixels = recipe.epochs * self.steps * passes * first[:, 0].numel()
        plan = plan or choose_plan(self.model, recipe, first, pixels, job.architecture.net)
        self.learner = Learner(self.model, recipe, plan, group)
        self.optimizer = make_optimizer(self.model, recipe)
        self.objective = OBJECTIVES[recipe.objective](recipe, self.learner, len(self.training), first.shape[1])
        self.objective.to(group.device)
        self.average = Average(self.model, recipe.average * recipe.epochs * self.steps)
        optimizers = [self.optimizer, *self.objective.optimizers]
        self.state = State(self.model, self.objective, optimizers, self.average.mean)
        group.broadcast([*self.model.state_dict().values(), *self.objective.state_dict().values()])

    def is_finished(self) -> bool:
        return len(self.state.history) >= self.recipe.epochs or bool(collapse(self.state.history, self.recipe.guard))

    def fit(self, epoch: int, on_step: Callable[[int], None]) -> float:
        """Train for an epoch, counted from 0, and return its mean loss; or infinity, as soon as it has diverged."""
        recipe, group = self.recipe, self.group
        with seeded(self.seed, "order", epoch):
            order = torch.randperm(len(self.training))
        # Leaving out the short last batch keeps every shape fixed. Each epoch leaves out other images.
        mine = order[: self.steps * self.size * group.size][group.rank :: group.size]
        total = torch.zeros((), device=group.device)
        with seeded(self.seed, "train", epoch, group.rank):
            for step, batch in enumerate(self.training.batches(mine, self.size), start=1):
                self.objective.progress = (epoch + (step - 0.5) / self.steps) / recipe.epochs
                for param_group in self.optimizer.param_groups:
                    param_group["lr"] = learning_rate(recipe, self.objective.progress)
                batch = batch._replace(images=augment(batch.images, recipe.shift, recipe.flip))
                total += self.learner.descend(self.objective, batch, self.optimizer)
                self.objective.after_step(batch)
                self.average.update(epoch * self.steps + step)
                if step % LOSS_CHECK_STEPS == 0 and self.diverged(total / step):
                    return math.inf
                on_step(step)
        self.agree(mine)
        return math.inf if self.diverged(total / self.steps) else self.mean(total / self.steps)

    def agree(self, mine: Tensor) -> None:
        """Make what each process has kept for itself the same on all, so that the leader's state is the whole run's."""
        for rows in self.objective.buffers(recurse=False):
            self.group.merge_rows(rows, mine)
        self.group.broadcast([*self.model.buffers(), *self.objective.buffers(), *self.average.mean.values()])

    def mean(self, value: Tensor) -> float:
        return float(self.group.sum(value)) / self.group.size

    def diverged(self, loss: Tensor) -> bool:
        # The last step can ruin the weights after the last loss was computed.
        finite = torch.stack([parameter.isfinite().all() for parameter in self.learner.trainable]).all()
        return not self.mean(torch.where(finite, loss, torch.inf)) < DIVERGED_LOSS

    def measure(self, epoch: int) -> dict[str, Any]:
        """Accuracy on the held-out images, and whatever else the log keeps of the model as it is now."""
        row: dict[str, Any] = {"lr": self.optimizer.param_groups[0]["lr"]}
        with seeded(self.seed, "validate", epoch, self.group.rank):
            if len(self.validation):
                row |= self.accuracy(self.validation, len(self.validation), self.recipe.validation_steps)
            if self.recipe.guard:
                row["guard"] = self.accuracy(self.training, self.size * self.group.size, GUARD_STEPS)["attacked"]
        if noises := noises_in(self.model):
            row["noise"] = {name: noise.size() for name, noise in noises.items()}
        if (radii := getattr(self.objective, "radii", None)) is not None:
            row["radius"] = float(radii.mean())
        return row

    def accuracy(self, loader: Loader, count: int, steps: int) -> dict[str, float]:
        """On the first `count` images: clean, and under `steps` of plain PGD, scored on a draw of its own."""
        model, threat = self.learner.deployed, self.objective.threat
        size = min(self.size, self.learner.micro_batches.size)
        right = torch.zeros(2 if steps else 1, device=self.group.device)
        with self.learner.frozen(), torch.no_grad():
            for batch in loader.batches(torch.arange(count)[self.group.rank :: self.group.size], size):
                labels, versions = self.objective.truth(batch), [batch.images]
                if steps:
                    source, rule = Backprop(model, cross_entropy), Steepest(2.5 * self.recipe.eps / steps)
                    versions.append(ascend(source, rule, threat, batch.images, labels, steps=steps))
                right += torch.stack([(model(images).argmax(1) == labels).sum() for images in versions])
        totals = self.group.sum(right).tolist()
        return {name: total / count for name, total in zip(("clean", "attacked"), totals, strict=False)}


def collapse(history: list[dict[str, Any]], guard: float) -> str:
    """What to tell the user if the newest epoch shows catastrophic overfitting, or else nothing."""
    if not guard or len(history) < 2 or history[-2]["guard"] - history[-1]["guard"] <= guard:
        return ""
    return (
        f"Accuracy under PGD fell from {history[-2]['guard']:.0%} to {history[-1]['guard']:.0%} in epoch"
        f" {len(history)}, a sign of catastrophic overfitting. Training stopped, and an earlier epoch is kept."
    )
