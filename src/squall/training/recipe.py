"""A recipe: every setting of a training run, read from short TOML files that may extend one another."""

import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from squall.core.errors import InputError
from squall.core.numbers import fraction

FOLDER = Path(__file__).parent / "recipes"
SHORT = "-short"


def as_number(value: Any) -> Any:
    """TOML has no fractions, so "8/255" comes as text."""
    return float(fraction(value)) if isinstance(value, str) else value


Amount = Annotated[float, BeforeValidator(as_number), Field(ge=0, strict=True)]
Positive = Annotated[Amount, Field(gt=0)]
Share = Annotated[Amount, Field(lt=1)]
Whole = Annotated[int, Field(ge=0, strict=True)]
Count = Annotated[Whole, Field(ge=1)]


class Recipe(BaseModel):
    """The defaults are PGD adversarial training without a defence. docs/training.md explains each setting."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    about: str = Field("", exclude=True)

    net: str = "resnet20"
    width: Count = 16
    size: Whole = 0
    pretrained: bool = True
    head: Literal["new", "keep"] = "new"
    keep_statistics: bool = False

    noise: Literal["none", "weights", "activations", "both"] = "none"
    rank: Whole = 5
    per_layer: bool = False
    barrage: Whole | tuple[Whole, Whole] = 0
    exclude: tuple[str, ...] = ()

    objective: Literal[
        "clean", "pgd", "half", "trades", "mart", "mma", "iaat", "l2l", "fast", "nfgsm", "advrt", "adapt"
    ] = "pgd"
    norm: Literal["linf", "l2"] = "linf"
    eps: Amount = 8 / 255
    steps: Count = 7
    step_size: Positive | None = None
    draws: Count = 1
    beta: Amount = 6.0
    max_eps: Positive | None = None
    gamma: Positive | None = None
    fixed_eps_until: Share = 1 / 11
    attacker_width: Count = 64

    optimizer: Literal["sgd", "ranger", "adamw"] = "sgd"
    lr: Positive = 0.1
    momentum: Share = 0.9
    nesterov: bool = False
    weight_decay: Amount = 1e-4
    factor_decay: Amount = 0.0
    clip: Amount = 0.0
    average: Share = 0.0

    epochs: Count = 30
    batch_size: Count = 128
    schedule: Literal["drops", "cosine", "triangle"] = "drops"
    drops: tuple[Share, ...] = (0.5, 0.75)
    drop_factor: Positive = 0.1

    shift: Share = 0.125
    flip: bool = True

    validation: Share = 0.04
    validation_steps: Whole = 10
    select: Literal["attacked", "clean", "last"] = "attacked"
    guard: Share = 0.0

    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: Literal["auto"] | bool = "auto"

    @property
    def stride(self) -> float:
        """The training attack's step: `step_size`, or else one that follows the radius."""
        return self.step_size or self.eps * min(1.25, max(0.25, 1.75 / self.steps))

    @model_validator(mode="after")
    def check_together(self) -> Self:
        defended = self.noise != "none" or self.barrage
        if self.select == "attacked" and self.validation and not self.validation_steps:
            raise InputError("select='attacked' needs validation_steps of 1 or more; set them, or select='clean'")
        if self.objective in ("adapt", "advrt") and not defended:
            raise InputError(f"objective={self.objective!r} trains through a defence; set barrage or noise")
        if (
            self.objective == "adapt"
            and self.net.startswith(("timm:", "torchvision:"))
            and not (self.pretrained and self.head == "keep")
        ):
            raise InputError("objective='adapt' learns from the network as it comes; set pretrained=true, head='keep'")
        if self.objective == "l2l" and self.steps > 2:
            raise InputError(f"steps={self.steps} counts the calls of L2L's attacker; set steps to 1 or 2")
        return self


def names() -> list[str]:
    """The built-in recipes. Each also has a short schedule, under its name plus `-short`."""
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def read_recipe(source: str | Path | Recipe | Mapping[str, Any] | None = None, /, **overrides: Any) -> Recipe:
    """The recipe with this built-in name, in this TOML file or with these settings, with `overrides` on top."""
    if isinstance(source, str | Path):
        settings, where = read_layers(str(source), Path(), ())[0], f"recipe {source}"
    elif source is None or isinstance(source, Recipe | Mapping):
        settings, where = dict(source or {}), "recipe"
    else:
        raise InputError(
            f"recipe must be a name, a TOML file or a dict, not a {type(source).__name__};"
            " labels go with the images, as in train(model, (images, labels))"
        )
    try:
        return Recipe(**settings | overrides)
    except ValidationError as error:
        # A union reports once for each of its members, and one line a setting is enough.
        faults = {fault["loc"][:1]: fault for fault in reversed(error.errors())}
        raise InputError(f"{where}: {'; '.join(map(explain, faults.values()))}") from None


def read_layers(source: str, beside: Path, seen: tuple[Path, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A file's settings over those of the recipe that it extends, and likewise its `[short]` table."""
    built_in = source.removesuffix(SHORT) in names()
    path = (FOLDER / f"{source.removesuffix(SHORT)}.toml" if built_in else beside / source).resolve()
    if not path.is_file():
        raise InputError(
            f"recipe {source!r} is neither built in nor a file{suggest(source, names())}; `squall train` lists them"
        )
    if path in seen:
        raise InputError(f"recipe {path} extends itself; remove one `extends`")
    try:
        own = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"recipe {path} is not valid TOML in UTF-8: {error}") from None
    if not own:
        raise InputError(f'recipe {path} is empty; start it with a line such as extends = "cni-w-resnet20"')
    parent, own_short = own.pop("extends", ""), own.pop("short", {})
    if not isinstance(parent, str) or not isinstance(own_short, dict):
        raise InputError(f"recipe {path}: `extends` must be one recipe's name, and `short` a table")
    if own_short and not built_in:
        raise InputError(f"recipe {path} has a [short] table, which only built-in recipes use; extend NAME{SHORT}")
    settings, short = read_layers(parent, path.parent, (*seen, path)) if parent else ({}, {})
    settings, short = settings | own, short | own_short
    return settings | short if built_in and source.endswith(SHORT) else settings, short


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Settings from `key=value` texts. A value is TOML, and text needs no quotes."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set {assignment} has no value; write key=value, as in --set rank=3")
        try:
            overrides[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key] = text
    return overrides


def explain(fault: Mapping[str, Any]) -> str:
    message = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should").replace("tuple", "list")
    if not fault["loc"]:
        return message
    key = fault["loc"][0]
    if fault["type"] == "extra_forbidden":
        return f"the key {key!r} is unknown{suggest(key, Recipe.model_fields)}"
    return f"{key}={fault['input']!r} is refused: {message}"


def suggest(word: str, known: Iterable[str]) -> str:
    return "".join(f" (did you mean {match}?)" for match in get_close_matches(word, list(known), n=1))
