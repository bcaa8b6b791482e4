"""What an audit learned about the model before attacking it. It is stored, so that a resumed audit attacks alike."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from squall.runtime.fast import Plan
from squall.runtime.planner import FastCopy
from squall.runtime.randomness import Randomness

Output = Literal["logits", "probabilities", "scaled"]
OwnGradient = Literal["usable", "zero", "non-finite", "missing"]
# The name under which an error of the model's own backward pass is kept.
OWN = "no repair"


@dataclass(frozen=True)
class Gradient:
    """One way to a gradient: the model under some `repairs`, or a classifier inside it.

    Attributes:
        inner: The gradient is that of the classifiers inside the defence, on their own.
        correlation: How well it predicts finite differences, if they could be taken.
        verified: It predicts them well enough to count as the model's true gradient.
        in_full: It gets a full attack on every image. The others get a trial on a sample.
    """

    repairs: tuple[str, ...] = ()
    inner: bool = False
    correlation: float | None = None
    verified: bool = False
    in_full: bool = True
    fast: FastCopy = field(default_factory=FastCopy)

    @property
    def own(self) -> bool:
        return not (self.repairs or self.inner)

    @property
    def name(self) -> str:
        return "the inner classifier" if self.inner else " + ".join(self.repairs) or "the model's own gradient"


@dataclass(frozen=True)
class Diagnosis:
    """The first look at the model.

    Attributes:
        gradient: The state of the model's own. "missing" means that its backward pass fails.
        gradients: The distinct ways to a gradient, the main attack's first. Empty if there is none.
        coherence: The share of one draw's squared gradient that other draws have too.
        positional: The model is not random, yet an image's answer changes with its row, as under a replayed draw.
        sound: The main gradient predicts finite differences nearly perfectly, which buys the cheap path.
        spread: The deviation of a typical image's logits.
        images: How many images were looked at.
        repeatability: How well one finite difference predicts another nearby, where that was measured.
        shared_draws: The model is random, and all images of a call meet the same draw.
        failed_repairs: The error that the model raised under each repair that it failed under.
        seen: How many of the images the model was trained on, if Squall trained it.
    """

    randomness: Randomness
    output: Output
    gradient: OwnGradient
    gradients: tuple[Gradient, ...]
    coherence: float
    batch_dependent: bool
    positional: bool
    fast: FastCopy
    sound: bool = False
    spread: float = 0.0
    images: int = 0
    repeatability: float | None = None
    replayable: bool = True
    shared_draws: bool = False
    failed_repairs: dict[str, str] = field(default_factory=dict)
    stateful: bool = False
    train_mode: bool = False
    seen: int | None = None

    @property
    def random(self) -> bool:
        return self.randomness == "fresh"

    @property
    def verified(self) -> bool:
        return any(gradient.verified for gradient in self.gradients)

    @property
    def own_is_sound(self) -> bool:
        return self.sound and self.gradients[0].own

    def to_json(self) -> dict[str, Any]:
        stored = {key: value for key, value in asdict(self).items() if key != "fast"}
        stored["gradients"] = [asdict(each) | {"fast": fast_to_json(each.fast)} for each in self.gradients]
        views = [gradient.repairs for gradient in self.gradients if not gradient.inner]
        return stored | {"views": views, "twin": fast_to_json(self.fast)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """The first release stored only the repairs of each gradient, under "views"."""
        if "gradients" in stored:
            gradients = [Gradient(**each | {"fast": fast_from_json(each["fast"])}) for each in stored["gradients"]]
        else:
            gradients = [Gradient(repairs) for repairs in stored["views"]]
        rest = {key: value for key, value in stored.items() if key not in ("gradients", "views", "twin")}
        found = tuple(replace(gradient, repairs=tuple(gradient.repairs)) for gradient in gradients)
        return cls(**rest, gradients=found, fast=fast_from_json(stored["twin"]))


def fast_to_json(fast: FastCopy) -> dict[str, Any]:
    return {"plan": asdict(fast.plan), "pooled": fast.pooled, "slack": fast.tolerance}


def fast_from_json(stored: Mapping[str, Any]) -> FastCopy:
    return FastCopy(Plan(**stored["plan"]), stored["pooled"], stored["slack"])
