"""What each level of effort may spend."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    """steps: the attack's budget, in gradient passes for each image that the model gets right.
    most_steps: what a finding may raise that to.
    tolerance: the attack has converged when its last round took less accuracy than this.
    queries: for each image that is left to a black-box attack.
    """

    steps: int
    most_steps: int
    tolerance: float
    queries: int
    clean_draws: int
    draws: int
    choice_draws: int
    portfolio: bool = False

    @property
    def escalates(self) -> bool:
        return self.most_steps > self.steps


EFFORTS = {
    "quick": Effort(35, 35, 0.04, queries=100, clean_draws=8, draws=16, choice_draws=4),
    "standard": Effort(100, 800, 0.025, queries=2000, clean_draws=16, draws=32, choice_draws=6),
    "thorough": Effort(2000, 8000, 0.01, queries=5000, clean_draws=64, draws=128, choice_draws=64, portfolio=True),
}
