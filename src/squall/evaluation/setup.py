"""What is the same for every batch of an audit: the user's model, the substitutes for it, and the budget."""

from dataclasses import dataclass

from torch import nn

from squall.attacks.gust import LOW_COHERENCE
from squall.results.diagnosis import Diagnosis, Gradient
from squall.results.settings import Settings
from squall.runtime.calling import Model, UserModel

# An attack that leaves less accuracy than this cannot have been much too weak, whatever hindered it.
NOTHING_LEFT = 0.01


@dataclass(frozen=True)
class Budget:
    """What an effort may spend.

    Attributes:
        steps: The main attack's gradient passes, for each image that the model gets right.
        most_steps: What it may raise that to while it is still gaining.
        other_steps: The steps of each further gradient attack, for each image that is left.
        tolerance: The main attack has converged when its last round took less accuracy than this.
        queries: For each image that is left to a black-box attack.
        choice_draws: The most draws on which two adversarial images are compared.
        clean_draws: The draws that score a clean image.
        draws: The draws that score an adversarial image.
    """

    steps: int
    most_steps: int
    other_steps: int
    tolerance: float
    queries: int
    choice_draws: int
    clean_draws: int
    draws: int

    @property
    def escalates(self) -> bool:
        return self.most_steps > self.steps


@dataclass(frozen=True)
class Substitute:
    """A function that is attacked in place of the user's model. Its answers are never scored.

    Attributes:
        gradient: What it is made of.
        random: Whether its calls differ.
        tolerance: The margin from which the user's model is sure to misclassify an image too; infinite if none is.
    """

    gradient: Gradient
    call: Model
    random: bool
    tolerance: float


@dataclass(frozen=True)
class Baseline:
    """The most accurate classifier inside the defence, and its fast copy."""

    model: UserModel
    fast: Substitute


@dataclass(frozen=True)
class Setup:
    """An audit's settings and models.

    Attributes:
        fast: The fast copy of `model`, with no repair.
        substitutes: One for each of the diagnosis's gradients, the main attack's first.
        inner: The classifiers inside the defence as one substitute, if there are any.
        source: The user's second model, to transfer attacks from.
    """

    settings: Settings
    budget: Budget
    diagnosis: Diagnosis
    model: UserModel
    fast: Substitute
    substitutes: list[Substitute]
    inner: Substitute | None
    baseline: Baseline | None
    source: nn.Module | None

    @property
    def may_have_local_optima(self) -> bool:
        """Noise evens local optima out, unless there is little of it and the margin is far from linear."""
        nearly_fixed = self.diagnosis.coherence >= LOW_COHERENCE and not self.diagnosis.sound
        return bool(self.substitutes) and (not self.model.random or nearly_fixed)
