"""The attack's progress, for the report."""

import numpy as np
import torch
from torch import Tensor

from squall.attacks.loop import Reading
from squall.attacks.task import Task
from squall.results.outcomes import PROGRESS_STEPS

# One draw is noisy, so each image's state is a mean over the last 1 / SMOOTHING of the steps.
SMOOTHING = 4


class ProgressLog:
    """Follows the share of images that the main attack has not yet made misclassified, on its own draws."""

    def __init__(self, task: Task, correct: Tensor) -> None:
        self.task, self.correct = task, correct.float()
        self.steps: list[float] = []
        self.shares: list[Tensor] = []

    def __call__(self, rows: Tensor, reading: Reading) -> None:
        correct = (self.task.margin(reading.logits, self.task.labels[rows]) <= 0).float()
        weight = min(1.0, SMOOTHING / (1 + len(self.steps))) if self.task.random else 1.0
        self.correct[rows] = self.correct[rows].lerp(correct, weight)
        self.steps.append(len(rows) / len(self.correct) + (self.steps[-1] if self.steps else 0))
        self.shares.append(self.correct.mean())

    def curve(self) -> Tensor:
        """Two rows over `PROGRESS_STEPS`: how many images were right there, and how many batches' images still ran."""
        if not self.steps:
            return torch.zeros(2, len(PROGRESS_STEPS))
        shares = np.interp(PROGRESS_STEPS, self.steps, torch.stack(self.shares).cpu().numpy())
        running = np.less_equal(PROGRESS_STEPS, self.steps[-1])
        return len(self.correct) * torch.from_numpy(np.stack([shares, running])).float()
