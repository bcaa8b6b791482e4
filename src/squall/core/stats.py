"""Estimates whose 95% intervals cover both the choice of images and the model's draws."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import special

TAIL = 0.025
RESAMPLES = 200

Array = NDArray[np.generic]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"

    def columns(self, name: str) -> dict[str, float]:
        """Its three cells in a table."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def shared_variance(replicates: Floats, batch: int) -> float:
    """The part of the variance of a column's mean that comes from images of one batch moving together.

    Args:
        replicates: `(images, columns)`, where the columns differ only in the draws, and rows come in batches of
            `batch`.
    """
    if replicates.shape[1] < 2:
        return 0.0
    blocks = (replicates[a:b] for a, b in pairwise([*range(0, len(replicates), batch), len(replicates)]))
    covariance = sum(block.sum(0).var(ddof=1) - block.var(1, ddof=1).sum() for block in blocks)
    return max(float(covariance), 0.0) / len(replicates) ** 2


def mean_variance(values: Floats, shared: float, draws: int) -> tuple[float, float]:
    """The variance of the mean of `values`, and the half width of its interval in standard errors."""
    own = float(values.var(ddof=1)) / len(values) if len(values) > 1 else 0.0
    if own + shared == 0:
        return 0.0, float(special.ndtri(1 - TAIL))
    freedom = (own + shared) ** 2 / (own**2 / max(len(values) - 1, 1) + shared**2 / max(draws - 1, 1))
    return own + shared, float(special.stdtrit(freedom, 1 - TAIL))


def student(values: Floats, shared: float = 0.0, draws: int = 1) -> Estimate:
    """The mean of per-image `values` of any range, with Student's interval."""
    mean, (variance, width) = float(values.mean()), mean_variance(values, shared, draws)
    return Estimate(mean, mean - width * variance**0.5, mean + width * variance**0.5)


def unseen(images: int) -> float:
    """The largest share of images that a sample of this size may well have missed altogether."""
    return 1 - TAIL ** (1 / images)


def proportion(values: Floats, shared: float = 0.0, draws: int = 1) -> Estimate:
    """The mean of per-image `values` in [0, 1], with Wilson's interval at the effective sample size.

    Images that all behave alike say nothing of a rare kind that does not, so the interval leaves room for that kind.
    It is therefore never empty.
    """
    mean, room = float(values.mean()), unseen(len(values))
    variance, width = mean_variance(values, shared, draws)
    correction = width**2 * variance / (mean * (1 - mean)) if 0 < mean < 1 else 0.0
    centre = (mean + correction / 2) / (1 + correction)
    half = (correction * mean * (1 - mean) + correction**2 / 4) ** 0.5 / (1 + correction)
    low, high = min(centre - half, mean * (1 - room)), max(centre + half, mean + (1 - mean) * room)
    return Estimate(mean, max(low, 0.0), min(high, 1.0))


def rate(hits: Array, batch: int) -> Estimate:
    """The chance of a hit in one call, from booleans `(images, draws)`. Each `batch` of rows shared its calls."""
    outcomes, draws = hits.astype(np.float64), hits.shape[1]
    return proportion(outcomes.mean(1), shared_variance(outcomes, batch) / draws, draws)


def over_draws(statistic: Callable[[Array], Floats], outcomes: Array, batch: int) -> Estimate:
    """The mean of a per-image `statistic` of all the draws together. Resampling the draws shows what batches share."""
    draws = outcomes.shape[1]
    columns = np.random.default_rng(0).integers(draws, size=(RESAMPLES if draws > 1 else 1, draws))
    replicates = np.stack([statistic(outcomes[:, chosen]) for chosen in columns], 1)
    return proportion(statistic(outcomes), shared_variance(replicates, batch), draws)


def survival(hits: Array, retries: int) -> Floats:
    """For each image, the chance that `retries` calls all hit: the share of such sets among its draws, so unbiased."""
    draws = hits.shape[1]
    chances = special.comb(np.arange(draws + 1), retries) / special.comb(draws, retries)
    return chances[np.count_nonzero(hits, axis=1)]


def plurality(predictions: Array, labels: Array) -> Floats:
    """For each image, 1 if its label is predicted most often, a fair share of 1 in a tie, and else 0."""
    ordered = np.sort(predictions, 1)
    place = np.arange(ordered.shape[1])
    starts = np.maximum.accumulate(np.where(np.diff(ordered, prepend=ordered[:, :1]) != 0, place, 0), 1)
    runs = place - starts + 1
    winners = runs == runs.max(1, keepdims=True)
    return (winners & (ordered == labels[:, None])).sum(1) / winners.sum(1)


def difference(first: Array, first_batch: int, second: Array, second_batch: int) -> Estimate:
    """The first rate less the second, from hits `(images, draws)` on the same images, which pairing cancels out."""
    sides = [(first.astype(np.float64), first_batch), (second.astype(np.float64), second_batch)]
    gaps = sides[0][0].mean(1) - sides[1][0].mean(1)
    shared = sum(shared_variance(hits, batch) / hits.shape[1] for hits, batch in sides)
    variance, width = mean_variance(gaps, shared, max(first.shape[1], second.shape[1]))
    mean, half = float(gaps.mean()), max(width * variance**0.5, unseen(len(gaps)))
    return Estimate(mean, max(mean - half, -1.0), min(mean + half, 1.0))
