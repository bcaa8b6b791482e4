"""The attack's progress, for the report."""

import numpy as np
import torch
from torch import Tensor

from squall.attacks.loop import Reading
from squall.attacks.task import Task

MARKS = np.unique(np.geomspace(1, 100_000, 120).round())
"""The numbers of steps an image, on average, at which progress is kept."""


class ProgressLog:
    """Follows the share of images that the attack has not turned, on its own draws. That is no score."""

    def __init__(self, task: Task, remaining: Tensor) -> None:
        self.task, self.remaining = task, remaining.clone()
        self.steps: list[float] = []
        self.shares: list[Tensor] = []

    def __call__(self, rows: Tensor, reading: Reading) -> None:
        stands = (self.task.margin(reading.logits, self.task.labels[rows]) <= 0).to(self.remaining.dtype)
        # One draw is jumpy, so each image's state is a mean over about the last quarter of the steps.
        weight = min(1.0, 4 / (1 + len(self.steps))) if self.task.random else 1.0
        self.remaining[rows] = self.remaining[rows].lerp(stands, weight)
        self.steps.append(len(rows) / len(self.remaining) + (self.steps[-1] if self.steps else 0))
        self.shares.append(self.remaining.mean())

    def curve(self) -> Tensor:
        """Two rows over `MARKS`: how many images stood there, and how many were in a batch still under attack."""
        if not self.steps:
            return torch.zeros(2, len(MARKS))
        shares = np.interp(MARKS, self.steps, torch.stack(self.shares).cpu().numpy())
        return len(self.remaining) * torch.from_numpy(np.stack([shares, np.less_equal(MARKS, self.steps[-1])])).float()
