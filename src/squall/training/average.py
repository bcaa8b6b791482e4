"""Weight averaging (Izmailov et al., 2018), which damps the overfitting of adversarial training."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class Average:
    """An exponential average of a model's weights and statistics over `span` steps, if that is more than one."""

    def __init__(self, model: nn.Module, span: float) -> None:
        self.span = span
        self.live = {
            name: value for name, value in model.state_dict().items() if span > 1 and value.is_floating_point()
        }
        self.mean = {name: value.clone() for name, value in self.live.items()}

    def update(self, step: int) -> None:
        """Take in the weights after this step of the run, counted from 1. Early on, all steps weigh the same."""
        if self.mean:
            torch._foreach_lerp_(list(self.mean.values()), list(self.live.values()), 1 / min(step, self.span))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the model has the averaged weights."""
        own = {name: value.clone() for name, value in self.live.items()}
        for name, value in self.live.items():
            value.copy_(self.mean[name])
        try:
            yield
        finally:
            for name, value in self.live.items():
                value.copy_(own[name])
