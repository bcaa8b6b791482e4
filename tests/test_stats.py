import numpy as np
import pytest
from scipy import special

from squall.core import stats

RUNS = 600


def coverage(estimate, truth, runs=RUNS):
    random = np.random.default_rng(0)
    return np.mean([(found := estimate(random)).low <= truth <= found.high for _ in range(runs)])


def probit_hits(random, images=96, draws=32, batch=32, between=1.0, shared=0.0, own=1.0):
    """A margin of mean 0.5, with a part for the image, one for the batch's draw, and one for the image's draw."""
    common = np.repeat(random.normal(size=(images // batch, draws)), batch, 0)
    margin = 0.5 + between * random.normal(size=(images, 1)) + shared * common + own * random.normal(size=common.shape)
    return margin > 0


@pytest.mark.parametrize(
    "parts",
    [
        {"own": 0.0},
        {},
        {"between": 0.0},
        {"shared": 1.0},
        {"between": 0.1, "shared": 1.0, "own": 0.1},
        {"between": 0.0, "shared": 1.0, "own": 0.0, "batch": 96},
        {"shared": 2.0, "draws": 8},
        {"images": 12, "batch": 12},
    ],
    ids=str,
)
def test_intervals_cover_the_truth_95_percent_of_the_time(parts):
    spread = np.hypot.reduce([parts.get("between", 1), parts.get("shared", 0), parts.get("own", 1)])
    covered = coverage(
        lambda random: stats.rate(probit_hits(random, **parts), parts.get("batch", 32)), special.ndtr(0.5 / spread)
    )
    assert 0.925 <= covered <= 0.99


def test_a_rare_kind_of_image_is_covered():
    def estimate(random):
        return stats.rate(random.random((30, 32)) < np.where(random.random((30, 1)) < 0.03, 0, 0.995), 30)

    assert coverage(estimate, 0.97 * 0.995) >= 0.93


@pytest.mark.parametrize("value", [False, True])
@pytest.mark.parametrize("images", [1, 100])
def test_intervals_are_not_empty_at_the_ends(value, images):
    found = stats.rate(np.full((images, 32), value), 64)
    assert found.value == value
    assert found.high - found.low == pytest.approx(1 - 0.025 ** (1 / images))


def test_the_retry_curve_is_unbiased_and_covered_when_draws_are_shared():
    random = np.random.default_rng(1)
    assert stats.survival(random.random((40_000, 8)) < 0.8, 4).mean() == pytest.approx(0.8**4, abs=0.005)

    def estimate(random):
        hits = np.repeat(random.random((4, 32)) < 0.8, 8, 0)
        return stats.retry_rate(hits, 2, 8)

    assert 0.93 <= coverage(estimate, 0.64) <= 0.995


def test_the_vote_shares_ties():
    predictions = np.array([[1, 1, 2, 3], [1, 2, 2, 1], [0, 0, 0, 1], [-1, -1, -1, 1], [4, 3, 2, 1]])
    assert stats.plurality(predictions, np.ones(5)).tolist() == [1, 0.5, 0, 0, 0.25]


def test_paired_differences_are_covered_and_sharper_than_either_rate():
    def pair(random):
        ease = random.normal(size=(200, 1)) * 2
        return [shift + ease + random.normal(size=(200, 16)) > 0 for shift in (0.3, 0)]

    def estimate(random):
        first, second = pair(random)
        return stats.difference(first, 50, second, 50)

    assert coverage(estimate, special.ndtr(0.3 / 5**0.5) - 0.5) >= 0.93
    gap, alone = estimate(np.random.default_rng(0)), stats.rate(pair(np.random.default_rng(0))[0], 50)
    assert gap.high - gap.low < (alone.high - alone.low) / 2


@pytest.mark.parametrize("retries", [2, 10])
@pytest.mark.parametrize(("between", "own"), [(0.1, 0.1), (0.3, 0.2), (1, 0.3)])
def test_the_retry_interval_covers_where_shared_noise_dominates(between, own, retries):
    places, weights = np.polynomial.hermite_e.hermegauss(60)
    truth = weights @ special.ndtr((1.5 + between * places) / np.hypot(1, own)) ** retries / weights.sum()

    def estimate(random):
        margins = (
            1.5 + between * random.normal(size=(32, 1)) + random.normal(size=32) + own * random.normal(size=(32, 32))
        )
        return stats.retry_rate(margins > 0, retries, 32)

    assert coverage(estimate, truth, runs=150) >= 0.93


@pytest.mark.parametrize("gap", [0.03, 0.06, 0.1])
def test_the_paired_interval_covers_a_one_sided_gap(gap):
    def estimate(random):
        chances = random.random((128, 1))
        return stats.difference(chances < 0.3 + gap, 128, chances < 0.3, 128)

    assert 0.93 <= coverage(estimate, gap, runs=3000) <= 0.98
