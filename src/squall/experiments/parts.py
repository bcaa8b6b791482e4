"""What an experiment is declared from. These are plain values, and equal ones stand for work that is done once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from squall.attacks import Attack
from squall.core.threats import Linf
from squall.core.validation import one_of
from squall.training.recipe import SHORT, Recipe, read_recipe

SCALES = ("smoke", "small", "paper")
TINY = {"width": 4, "attacker_width": 4, "epochs": 1, "steps": 1, "batch_size": 16, "lr": 0.01, "validation": 0}


@dataclass(frozen=True)
class Length:
    """How long a run trains at `small`. The table shows `name`, so that nobody takes a token run for a real one."""

    name: str
    epochs: int
    limit: int | None = None


@dataclass(frozen=True)
class Training:
    """One run of a recipe. `seed` is added to the experiment's, and `start` is the model to fine-tune."""

    name: str
    recipe: Recipe
    length: str
    limit: int | None = None
    seed: int = 0
    start: "Training | str | None" = None


Model = Training | str
"""A model to train, or the MODEL words of one that exists."""


@dataclass(frozen=True)
class Scale:
    """The size of the job. `model` takes the place of the models that BaRT's experiments would train."""

    name: str
    model: str | None = None

    def __post_init__(self) -> None:
        one_of(SCALES, scale=self.name)

    def pick[T](self, smoke: T, small: T, paper: T) -> T:
        return (smoke, small, paper)[SCALES.index(self.name)]

    @property
    def effort(self) -> str:
        return self.pick("quick", "standard", "thorough")

    @property
    def surrogates(self) -> tuple[int, int]:
        """The steps and the batch size that each surrogate trains with."""
        return self.pick((1, 2), (1000, 32), (1000, 32))

    def training(self, name: str, length: Length, seed: int = 0, **settings: Any) -> Training:
        """The built-in recipe `name`: shrunk to almost nothing, cut to `length`, or as it stands."""
        if self.name == "smoke":
            net = "wrn-10-1" if "wrn" in name else "resnet8"
            return Training(name, read_recipe(name, net=net, **TINY | settings), "smoke", 32, seed)
        if self.name == "small":
            recipe = read_recipe(name + SHORT, epochs=length.epochs, **settings)
            return Training(name, recipe, length.name, length.limit, seed)
        return Training(name, read_recipe(name, **settings), "full", None, seed)


@dataclass(frozen=True)
class Setup:
    """All that one audit depends on. `radius` is in 255ths, and a `k` of None leaves the model as it is."""

    model: Model
    images: int
    radius: int = 8
    k: int | None = None
    members: int = 1
    combine: str = "softmax"
    targeted: bool = False

    @property
    def threat(self) -> Linf:
        return Linf(self.radius / 255)


@dataclass(frozen=True)
class TransferFrom:
    """A transfer attack whose source has yet to be trained."""

    source: Training
    steps: int
    draws: int = 1
    smoothing: float | None = None

    @property
    def passes(self) -> int:
        return self.steps * self.draws


@dataclass(frozen=True)
class Row:
    """A line of the table: `setup` under the paper's `attack`.

    Attributes:
        learned: Follow the surrogates' gradients through the barrage.
        published: The key of the paper's figures.
        images: How many images meet the paper's attack, if more than meet the audit.
    """

    label: str
    setup: Setup
    attack: Attack | TransferFrom
    learned: bool = False
    published: str = ""
    images: int = 0

    @property
    def attacked(self) -> Setup:
        """The setup of the paper's attack."""
        return replace(self.setup, images=max(self.images, self.setup.images))

    @property
    def attack_name(self) -> str:
        if isinstance(self.attack, TransferFrom):
            return "Smoothed transfer" if self.attack.smoothing else "Transfer"
        gradient = "" if self.setup.k is None else ", learned" if self.learned else ", exact"
        return type(self.attack).__name__ + gradient

    @property
    def needs_surrogates(self) -> bool:
        return self.learned and bool(self.setup.k)


@dataclass(frozen=True)
class Experiment:
    """Its plot runs along the column `axis`; without one, it shows the rows one above another."""

    name: str
    about: str
    declare: Callable[[Scale], Iterable[Row]] = field(repr=False)
    axis: str = ""
    measures: Literal["accuracy", "norm", "cosine", "nothing"] = "accuracy"

    def rows(self, scale: Scale) -> list[Row]:
        return list(self.declare(scale))
