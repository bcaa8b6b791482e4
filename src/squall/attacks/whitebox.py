"""The published gradient attacks within a fixed radius."""

from dataclasses import KW_ONLY, dataclass, field

from torch import Tensor

from squall import losses
from squall.attacks.base import Attack
from squall.attacks.gradients import Backprop, OfMeanLogits
from squall.attacks.rules import Aggregated, Halving, Steepest
from squall.attacks.task import Task
from squall.core.validation import at_least, positive


@dataclass(frozen=True)
class FGSM(Attack):
    """One step of the full radius from the clean image (Goodfellow et al., 2015)."""

    steps: int = field(default=1, init=False)
    _: KW_ONLY
    loss: losses.Loss = losses.cross_entropy

    def climb(self, task: Task) -> Tensor:
        source = Backprop(task.model, task.aim(self.loss), self.draws)
        return task.ascend(source, Steepest(task.threat.eps), 1, task.images, keep_best=False)


@dataclass(frozen=True)
class PGD(Attack):
    """Projected gradient descent from a random start (Madry et al., 2018), averaging `draws` gradients a step (EoT).

    Attributes:
        step_size: By default a quarter of the radius, or more where so few steps could not cross the ball.
    """

    steps: int = 40
    _: KW_ONLY
    step_size: float | None = None
    loss: losses.Loss = losses.cross_entropy

    def __post_init__(self) -> None:
        super().__post_init__()
        positive(step_size=self.step_size)

    def climb(self, task: Task) -> Tensor:
        size = self.step_size or task.threat.eps * max(0.25, 2.5 / self.steps)
        return task.ascend(Backprop(task.model, task.aim(self.loss), self.draws), Steepest(size), self.steps)


@dataclass(frozen=True)
class APGD(Attack):
    """PGD that tunes its own step size (Croce and Hein, 2020).

    Unlike the original it averages the loss over the draws as well as the gradient, and no one draw counts as success.

    Attributes:
        stop: On a model that is not random, spend no more passes on an image once it is misclassified.
    """

    _: KW_ONLY
    loss: losses.Loss = losses.cross_entropy
    stop: bool = True

    def climb(self, task: Task) -> Tensor:
        source = Backprop(task.model, task.aim(self.loss), self.draws)
        return task.ascend(source, Halving(task.random), self.steps, stop=self.stop)


@dataclass(frozen=True)
class AggMo(Attack):
    """The attack on random transforms of Sitawarin et al. (2022): aggregated momentum on the mean logits' margin.

    The original also gives all draws of a step one order of transforms, which takes access to the defence's insides.
    Here every draw is the model's own.

    Attributes:
        reach: The constant step, in radii.
    """

    steps: int = 1000
    draws: int = 10
    _: KW_ONLY
    reach: float = 1 / 16
    momenta: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        positive(reach=self.reach)
        at_least(1, momenta=self.momenta)

    def climb(self, task: Task) -> Tensor:
        source = OfMeanLogits(task.model, task.aim(self.loss), self.draws if task.random else 1)
        return task.ascend(source, Aggregated(self.reach, self.momenta), self.steps)
