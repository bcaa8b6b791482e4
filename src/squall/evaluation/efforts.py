"""What each level of effort runs, and what it may spend."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from squall.evaluation.search import Search
from squall.evaluation.setup import Budget
from squall.evaluation.stages.gradients import main_attack, other_substitutes, unmoved_images
from squall.evaluation.stages.local_optima import local_optima
from squall.evaluation.stages.portfolio import published_attacks, retries_and_vote

Stage = Callable[[Search], None]


@dataclass(frozen=True)
class Effort:
    """Its `stages` run in order on each batch. With `exact`, a model that is not random keeps its precision."""

    budget: Budget
    stages: tuple[Stage, ...]
    exact: bool = False


GRADIENT_ATTACKS = (main_attack, other_substitutes, unmoved_images)

EFFORTS = {
    "quick": Effort(
        Budget(35, 35, other_steps=35, tolerance=0.04, queries=100, choice_draws=8, clean_draws=8, draws=16),
        (*GRADIENT_ATTACKS, local_optima),
    ),
    "standard": Effort(
        Budget(100, 800, other_steps=80, tolerance=0.025, queries=1000, choice_draws=12, clean_draws=16, draws=32),
        (*GRADIENT_ATTACKS, local_optima),
    ),
    "thorough": Effort(
        Budget(2000, 8000, other_steps=200, tolerance=0.01, queries=5000, choice_draws=64, clean_draws=64, draws=128),
        (*GRADIENT_ATTACKS, partial(local_optima, everything=True), published_attacks, retries_and_vote),
        exact=True,
    ),
}
