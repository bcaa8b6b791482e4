"""What all named attacks share: the public call, restarts, and a user's own loss or surrogate."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from squall import losses
from squall.attacks.gradients import with_surrogate
from squall.attacks.task import Task
from squall.core.errors import InputError
from squall.core.goals import Goal, Targeted
from squall.core.threats import Threat, check_threat
from squall.core.validation import as_images, as_labels, at_least, check_classes
from squall.runtime.calling import Model, user_model
from squall.runtime.planner import plan_attack
from squall.runtime.seeding import seeded

# Paired draws on which restarts are compared. They resolve a difference of a quarter of a margin's deviation.
CHOICE_DRAWS = 16


@dataclass(frozen=True)
class Attack(ABC):
    """A recipe for the attack loop.

    Attributes:
        steps: Moves of each image.
        draws: Calls of the model that each step averages.
        restarts: Whole runs. Each image keeps its best, compared on draws of their own.
        loss: From logits and labels to a number an image, to be maximised.
        surrogate: A differentiable function from images to logits, whose gradient replaces the model's.
    """

    steps: int = 100
    draws: int = 1
    _: KW_ONLY
    restarts: int = 1
    loss: losses.Loss = losses.margin
    surrogate: Model | None = None

    def __post_init__(self) -> None:
        at_least(1, steps=self.steps, draws=self.draws, restarts=self.restarts)
        if not callable(self.loss):
            raise InputError(f"loss={self.loss!r} must be a function of logits and labels, as squall.losses.margin is")

    def __call__(
        self,
        model: nn.Module,
        images: Any,
        labels: Any,
        threat: Threat,
        *,
        targets: Any = None,
        seed: int | None = None,
    ) -> Tensor:
        """Adversarial images within `threat`, on the device and in the shape of `images`.

        Args:
            images: `(N, C, H, W)`, floats in [0, 1] or uint8. They are attacked as one batch.
            targets: A class for each image to reach. Without them any wrong class will do.
            seed: By default the attack draws from the global generators.
        """
        with self.task(model, images, labels, threat, targets, seed) as task:
            return self.run(task).to(torch.as_tensor(images).device)

    @contextmanager
    def task(
        self, model: nn.Module, images: Any, labels: Any, threat: Threat, targets: Any, seed: int | None
    ) -> Iterator[Task]:
        """Check a user's arguments, and set their model up for the block."""
        check_threat(threat)
        with torch.inference_mode(False):
            images = as_images(images)
            labels = as_labels(labels, len(images))
            targets = None if targets is None else as_labels(targets, len(images), "targets")
        # A single pass chooses nothing and averages nothing, so it need not know whether the model is random.
        with (
            user_model(model, images[:2], probe_randomness=self.passes > 1) as user,
            nullcontext() if seed is None else seeded(seed, "attack"),
        ):
            check_classes(labels, user.classes, targets)
            images = images.to(user.device, copy=True)
            aims = (labels if targets is None else targets).to(user.device, copy=True)
            fast = plan_attack(user, images, len(images) * self.passes, exact=True)
            goal = Goal() if targets is None else Targeted()
            yield Task(fast.build(user, images), images, aims, threat, goal, user.random, fast.tolerance)

    @property
    def passes(self) -> int:
        """About how many times each image goes through the model."""
        return self.steps * self.draws * self.restarts

    def run(self, task: Task) -> Tensor:
        """The attack on a checked task."""
        best = self.climb(self.with_surrogate_gradient(task))
        for _ in range(self.restarts - 1):
            best = task.best([best, self.climb(self.with_surrogate_gradient(task))], CHOICE_DRAWS)
        return best

    def with_surrogate_gradient(self, task: Task) -> Task:
        """The task with the surrogate's gradient, where there is one."""
        return task if self.surrogate is None else replace(task, model=with_surrogate(task.model, self.surrogate))

    @abstractmethod
    def climb(self, task: Task) -> Tensor:
        """One run of the attack, which a subclass defines. Returns the adversarial images."""
