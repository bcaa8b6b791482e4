"""The checks that a result must pass to be trusted. `register` adds one to those that every audit runs."""

from typing import Any

from squall.evaluation.checks.agreement import Agreement
from squall.evaluation.checks.base import Audit, Check, Evidence, NotRun, Verdict
from squall.evaluation.checks.batch_independence import BatchIndependence
from squall.evaluation.checks.black_box import BlackBox
from squall.evaluation.checks.candidates import Candidates
from squall.evaluation.checks.convergence import Convergence
from squall.evaluation.checks.finite_differences import FiniteDifferences
from squall.evaluation.checks.finite_logits import FiniteLogits
from squall.evaluation.checks.gradient import HasGradient
from squall.evaluation.checks.gradient_noise import GradientNoise
from squall.evaluation.checks.jumps import Jumps
from squall.evaluation.checks.local_optima import LocalOptima
from squall.evaluation.checks.named_attack import NamedAttack
from squall.evaluation.checks.other_gradients import OtherGradients
from squall.evaluation.checks.predicted_gain import PredictedGain
from squall.evaluation.checks.several_calls import SeveralCalls
from squall.evaluation.checks.state import Stateless
from squall.evaluation.checks.substitutes import Substitutes
from squall.evaluation.checks.transfer import SourceTransfer
from squall.evaluation.checks.unbounded import Unbounded
from squall.evaluation.checks.unseen_images import UnseenImages

__all__ = ["CHECKS", "Audit", "Check", "Evidence", "NotRun", "Verdict", "register"]

CHECKS: dict[str, Check[Any]] = {}


def register(check: Check[Any]) -> None:
    """Have every audit in this process run `check`. It replaces one of the same name."""
    CHECKS[check.name] = check


for built_in in (
    NamedAttack(),
    HasGradient(),
    FiniteDifferences(),
    PredictedGain(),
    Jumps(),
    Agreement(),
    Convergence(),
    LocalOptima(),
    GradientNoise(),
    Unbounded(),
    Substitutes(),
    OtherGradients(),
    SeveralCalls(),
    SourceTransfer(),
    Candidates(),
    BlackBox(),
    FiniteLogits(),
    BatchIndependence(),
    Stateless(),
    UnseenImages(),
):
    register(built_in)
