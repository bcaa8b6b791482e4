"""Deciding, image by image, whether a candidate is a better adversarial image than the best so far."""

from dataclasses import dataclass

import torch
from torch import Tensor

from squall.attacks.task import Task, mean_and_deviation, softened

# Every pair is first compared on this many draws. Most are then clear, and only the rest get more.
FIRST_DRAWS = 3
# The standard errors by which a difference is clear on so few draws: Student's t at 97.5% for two degrees of freedom.
CLEAR = 4.3
# The wins less the losses, as a share of the images, from which one attack is plainly the better: three to one.
CLEAR_MAJORITY = 0.5


@dataclass(frozen=True)
class Comparison:
    """A candidate against the best so far, `(N,)` each.

    Attributes:
        better: Whether to take the candidate.
        gain: What that is expected to add to the attacker's chance of success.
        ahead: The least by which the candidate's margin is the higher, allowing two standard errors.
        margin: The mean margin of whichever is kept; and `deviation`, its deviation over draws.
    """

    better: Tensor
    gain: Tensor
    ahead: Tensor
    margin: Tensor
    deviation: Tensor


def compare(task: Task, best: Tensor, candidate: Tensor, most_draws: int) -> Comparison:
    """On paired draws of their own, which neither an attack nor the scorer sees."""
    first = task.margins([best, candidate], FIRST_DRAWS)
    if not task.random:
        old, new = first[:, 0]
        gain = (new > 0).to(new.dtype) - (old > 0).to(new.dtype)
        return Comparison(new > old, gain.clamp_min(0), new - old, torch.maximum(old, new), torch.zeros_like(old))

    summary = summarise(first)
    gain, gain_error = summary[:2]
    # Where one attack is plainly the better on the whole, only the images that say otherwise need more draws.
    expected = gain.sign().mean() * gain.sign() > CLEAR_MAJORITY
    if len(rows := (~expected & (gain.abs() <= CLEAR * gain_error)).nonzero()[:, 0]):
        more = task.take(rows).margins([best[rows], candidate[rows]], most_draws - FIRST_DRAWS)
        summary[:, rows] = summarise(torch.cat([first[:, :, rows], more], 1))
    gain, gain_error, ahead, old, old_deviation, new, new_deviation = summary
    gain = shrunk(gain, gain_error)
    better = gain > 0
    return Comparison(
        better, gain.clamp_min(0), ahead, new.where(better, old), new_deviation.where(better, old_deviation)
    )


def summarise(margins: Tensor) -> Tensor:
    """From the margins `(2, draws, N)` of the best and the candidate, the seven rows that `compare` unpacks."""
    root, scaled = margins.shape[1] ** 0.5, softened(margins)
    # The difference of two sigmoids, in a form that keeps its sign where both have rounded to 1.
    successes = scaled[1].sigmoid() * (-scaled[0]).sigmoid() - scaled[0].sigmoid() * (-scaled[1]).sigmoid()
    gain, gain_deviation = mean_and_deviation(successes)
    ahead, ahead_deviation = mean_and_deviation(margins[1] - margins[0])
    both = (*mean_and_deviation(margins[0]), *mean_and_deviation(margins[1]))
    return torch.stack([gain, gain_deviation / root, ahead - 2 * ahead_deviation / root, *both])


def shrunk(gains: Tensor, errors: Tensor) -> Tensor:
    """Each gain drawn toward the mean of all by as much as it is uncertain (empirical Bayes).

    A weaker attack wins some noisy comparisons by luck. Without this, each one offered would spoil a few images.
    """
    between = (gains.var(correction=0) - errors.square().mean()).clamp_min(errors.square().mean() / len(gains))
    weight = (between / (between + errors.square())).nan_to_num(1.0)
    return weight * gains + (1 - weight) * gains.mean()
