"""Estimates whose 95% intervals cover both the choice of images and the model's draws."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

TAIL = 0.025
RESAMPLES = 200
# Draws are resampled for about this many images at a time, so that memory does not grow with their number.
BLOCK_IMAGES = 4096

Array = NDArray[Any]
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


def shared_variance(replicates: Array, batch: int) -> float:
    """The part of the variance of a column's mean that comes from images of one batch moving together.

    Args:
        replicates: `(images, columns)`, where the columns differ only in the draws, and rows come in batches of
            `batch`.
    """
    if replicates.shape[1] < 2:
        return 0.0
    blocks = (
        replicates[a:b].astype(np.float64) for a, b in pairwise([*range(0, len(replicates), batch), len(replicates)])
    )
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
    return proportion(hits.mean(1), shared_variance(hits, batch) / hits.shape[1], hits.shape[1])


def over_draws(statistic: Callable[[Array, slice], Floats], outcomes: Array, batch: int) -> Estimate:
    """The mean of a per-image `statistic` of all the draws together, which is given some rows and their place.

    Resampling the draws shows what the images of a batch share.
    """
    count, draws = outcomes.shape
    columns, shared = np.random.default_rng(0).integers(draws, size=(RESAMPLES if draws > 1 else 1, draws)), 0.0
    size = batch * max(1, BLOCK_IMAGES // batch)
    blocks = [slice(start, start + size) for start in range(0, count, size)]
    for rows in blocks:
        replicates = np.stack([statistic(outcomes[rows][:, chosen], rows) for chosen in columns], 1)
        shared += shared_variance(replicates, batch) * (len(replicates) / count) ** 2
    return proportion(np.concatenate([statistic(outcomes[rows], rows) for rows in blocks]), shared, draws)


def retry_rate(hits: Array, retries: int, batch: int) -> Estimate:
    """The chance that `retries` calls all hit.

    Where the images of a batch miss together, it rests on a few draws, and resampling cannot show a kind that was not
    met. Were they to move as one, each image's exact bounds would hold for all at once. The interval reaches toward
    those bounds by as much as the images are correlated.
    """
    found = over_draws(lambda rows, _: survival(rows, retries), hits, batch)
    batches = -(-len(hits) // batch)
    right = batches * np.count_nonzero(hits, axis=1)
    wrong = batches * hits.shape[1] - right
    lowest = special.betaincinv(right, wrong + 1, TAIL)[right > 0] ** retries
    highest = np.where(wrong > 0, special.betaincinv(right + 1, wrong, 1 - TAIL), 1)[right > 0] ** retries
    together = correlation(hits, batch) ** 0.5
    low, high = (found.value + together * (bound.sum() / len(hits) - found.value) for bound in (lowest, highest))
    return Estimate(found.value, min(found.low, float(low)), max(found.high, float(high)))


def unanimous(hit: bool, calls: int, retries: int = 1) -> Estimate:
    """For images that share their draws, and all came out alike in this many `calls`. Those are all the evidence."""
    return Estimate(1.0, (1 - unseen(calls)) ** retries, 1.0) if hit else Estimate(0.0, 0.0, unseen(calls) ** retries)


def correlation(outcomes: Array, batch: int) -> float:
    """The mean correlation between the hits of two images of a batch. A lone pair that agrees by chance counts half."""
    shares, draws = outcomes.mean(1), outcomes.shape[1]
    deviations = (shares * (1 - shares) * draws / max(draws - 1, 1)) ** 0.5
    most = sum(
        block.sum() ** 2 - (block**2).sum() for block in np.split(deviations, range(batch, len(outcomes), batch))
    )
    return shared_variance(outcomes, batch) * len(outcomes) ** 2 / (most + 2 * 0.5**2)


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
    sides = [(first, first_batch), (second, second_batch)]
    gaps = sides[0][0].mean(1) - sides[1][0].mean(1)
    shared = sum(shared_variance(hits, batch) / hits.shape[1] for hits, batch in sides)
    variance, width = mean_variance(gaps, shared, max(first.shape[1], second.shape[1]))
    mean, squares = float(gaps.mean()), float(gaps.var())
    # Where the gap comes from a few images, a larger one would have a larger variance too. For gaps of 0 and 1 this
    # gives Wilson's interval, and for symmetric ones Student's.
    skew = float(((gaps - mean) ** 3).mean()) / squares if squares else 0.0
    shift, room = width**2 * skew / (2 * len(gaps)), unseen(len(gaps))
    half = (shift**2 + width**2 * variance) ** 0.5
    return Estimate(mean, max(mean - max(half - shift, room), -1.0), min(mean + max(half + shift, room), 1.0))
