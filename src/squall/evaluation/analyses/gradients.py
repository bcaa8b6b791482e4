"""BaRT's diagnostics: how large the attack's gradient is, and how much of it survives from one step to the next."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from squall.attacks import PGD
from squall.attacks.loop import Reading
from squall.core.threats import Threat, cosines, lengths
from squall.core.validation import at_least
from squall.data import Batches
from squall.models.attributes import opened
from squall.runtime import files
from squall.runtime.memory import batch_size
from squall.runtime.seeding import derive, seeded


@dataclass(frozen=True)
class GradientStatistics:
    """What `gradient_statistics` measured.

    Attributes:
        norms: The L2 norm of each step's mean gradient, `(N, steps)`.
        cosines: The absolute cosine between successive gradients, `(N, steps - 1)`.
    """

    norms: Tensor
    cosines: Tensor

    def summary(self) -> dict[str, dict[str, float]]:
        """The least, greatest, mean, deviation and median of the "norm" and the "cosine", over images and steps."""
        reductions = {"least": torch.min, "greatest": torch.max, "mean": torch.mean}
        reductions |= {"deviation": torch.std, "median": torch.median}
        return {
            name: {word: float(reduce(values)) for word, reduce in reductions.items()}  # type: ignore[operator]
            for name, values in (("norm", self.norms), ("cosine", self.cosines))
        }

    def save(self, folder: str | Path) -> None:
        """Write table.csv with the statistics, and by_step.csv, norms.png and cosines.png with the curves."""
        from squall.reports.sweeps import write_gradients  # Matplotlib is slow to import

        folder = Path(folder).expanduser()
        with files.reserved(
            folder, {"gradients": self.summary()["norm"]["mean"]}, ("table.csv", "by_step.csv", "*s.png")
        ):
            write_gradients(self.summary(), self.norms, self.cosines, folder)


def gradient_statistics(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    threat: Threat,
    steps: int = 40,
    draws: int = 40,
    seed: int = 0,
) -> GradientStatistics:
    """Follow the cross-entropy gradient along PGD. `images` and `labels` are as for `audit`."""
    at_least(2, steps=steps)
    attack, parts = PGD(steps, draws), []
    with seeded(seed, "data"):
        batches = Batches(opened(images, model), labels)
        for chunk in batches.chunks(batch_size(next(batches.chunks(1)).images)):
            with attack.task(model, chunk.images, chunk.labels, threat, None, derive(seed, chunk.number)) as task:
                log = GradientLog()
                (attack if task.random else replace(attack, draws=1)).run(replace(task, on_reading=log))
            parts.append([torch.stack(log.norms, 1).cpu(), torch.stack(log.cosines, 1).cpu()])
    return GradientStatistics(*(torch.cat(column) for column in zip(*parts, strict=True)))


class GradientLog:
    def __init__(self) -> None:
        self.norms: list[Tensor] = []
        self.cosines: list[Tensor] = []
        self.last: Tensor | None = None

    def __call__(self, rows: Tensor, reading: Reading) -> None:
        self.norms.append(lengths(reading.gradient))
        if self.last is not None:
            self.cosines.append(cosines(reading.gradient, self.last).abs())
        self.last = reading.gradient
