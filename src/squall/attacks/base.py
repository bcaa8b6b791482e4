"""What all named attacks share: the public call, restarts, and a user's own loss or surrogate."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from squall import losses
from squall.attacks.planning import choose_fast_copy
from squall.attacks.repair import with_surrogate
from squall.attacks.task import Task
from squall.core.threats import Threat, check_threat
from squall.core.validation import as_images, as_labels, at_least, check_classes
from squall.runtime.calling import Model, checked, device_and_dtype, first_call, isolated, randomness, restoring
from squall.runtime.seeding import seeded

CHOICE_DRAWS = 16


@dataclass(frozen=True)
class Attack(ABC):
    """A recipe for the attack loop.

    steps: moves of each image.
    draws: calls of the model that each step averages.
    restarts: whole runs. Each image keeps its best, judged on draws of their own.
    loss: from logits and labels to a number an image, to be maximised.
    surrogate: a differentiable function from images to logits, whose gradient replaces the model's.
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
            raise ValueError(f"loss={self.loss!r} must be a function of logits and labels, as squall.losses.margin is")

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

        images: `(N, C, H, W)`, floats in [0, 1] or uint8. They are attacked as one batch.
        targets: a class for each image to reach. Without them any wrong class will do.
        seed: by default the attack draws from the global generators.
        """
        with self.task(model, images, labels, threat, targets, seed) as task:
            return self.run(task).to(torch.as_tensor(images).device)

    @contextmanager
    def task(
        self, model: nn.Module, images: Any, labels: Any, threat: Threat, targets: Any, seed: int | None
    ) -> Iterator[Task]:
        """Check a user's arguments, and borrow their model for the block."""
        check_threat(threat)
        with restoring(model), nullcontext() if seed is None else seeded(seed, "attack"):
            images = as_images(images)
            labels = as_labels(labels, len(images))
            targets = None if targets is None else as_labels(targets, len(images), "targets")
            device, dtype = device_and_dtype(model, images)
            call = checked(model, dtype)
            images = images.to(device, copy=True)
            # A single pass chooses nothing and draws nothing, so it need not know.
            kind = randomness(call, images[:2]) if self.passes > 1 else "fresh"
            call = isolated(call) if kind == "frozen" else call
            check_classes(labels, first_call(call, images[:2]).shape[1], targets)
            aims = (labels if targets is None else targets).to(device, copy=True)
            task = Task(call, images, aims, threat, targeted=targets is not None, random=kind == "fresh")
            if kind != "frozen":
                fast = choose_fast_copy(model, task, len(images) * self.passes, exact=True)
                task = replace(task, model=fast.build(model, images), tolerance=fast.tolerance)
            yield task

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
        """One run."""
