"""The arguments that several commands share, and how their words become objects."""

import dataclasses
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from squall.core.errors import InputError
from squall.core.numbers import fraction

if TYPE_CHECKING:
    import torch

    from squall.attacks import Attack
    from squall.core.threats import Threat
    from squall.data import ImageSet
    from squall.nets.pretrained import Classifier

MODEL, ATTACK = "Model and defence", "Attack"
DATA_FORMS = "Class folders, a CSV of file and label, Parquet, an .npz, torchvision's CIFAR or MNIST, or hf:NAME."
RESUMES = "The folder to write. The same command again resumes it."

Model = Annotated[
    str, typer.Argument(help="file.py:function, torchvision:NAME, timm:NAME, hf:NAME, a .pt2 file, or a run's folder.")
]
Data = Annotated[str, typer.Argument(help=DATA_FORMS)]
MaybeData = Annotated[str | None, typer.Option(help=DATA_FORMS)]
Out = Annotated[Path, typer.Option(help=RESUMES)]
MaybeOut = Annotated[Path | None, typer.Option(help=RESUMES)]
Eps = Annotated[str, typer.Option(help="The radius, for pixels in [0, 1], such as 8/255.")]
Norm = Annotated[str, typer.Option(help="linf or l2.")]
Limit = Annotated[int | None, typer.Option(help="Take this many images, sampled across the classes.")]
Effort = Annotated[str, typer.Option(help="quick, standard or thorough.")]
Seed = Annotated[int, typer.Option(help="Every draw follows from it.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, ...; by default a GPU if there is one.")]


def about_model(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=MODEL)


Weights = Annotated[str | None, about_model("A checkpoint to load into the network. It sets the number of classes.")]
Classes = Annotated[str | None, about_model("The order of the outputs: alphabetical, or a file with a name a line.")]
Net = Annotated[str | None, about_model("For a run that trained a network of your own, that network.")]
Restrict = Annotated[bool, about_model("Only the classes that occur in the data can be the answer.", "--restrict")]
Mean = Annotated[str | None, about_model("For a model that expects normalised images, as in 0.485,0.456,0.406.")]
Std = Annotated[str | None, about_model("The deviation that goes with --mean.")]
Size = Annotated[str | None, about_model("Resize and crop the images to this size, as in 224 or 96,128.")]
Depth = Annotated[int | None, about_model("Put a barrage of this many transforms in front, or change the model's own.")]
Gradient = Annotated[str | None, about_model("The barrage's gradient: exact, identity, or a folder of surrogates.")]
Members = Annotated[int | None, about_model("Combine this many calls into each answer.")]
Combine = Annotated[str, about_model("How an ensemble combines: softmax, logits or majority.")]

Attacks = Annotated[
    list[str] | None,
    typer.Option(
        help="Report this attack's figure, as in pgd or pgd:steps=50,draws=20. One of gust, fgsm, "
        "pgd, apgd, aggmo, cw, ddn, nattack, square, spsa, transfer. May be repeated.",
        rich_help_panel=ATTACK,
    ),
]
Source = Annotated[str | None, typer.Option(help="A second MODEL to transfer attacks from.", rich_help_panel=ATTACK)]
Targeted = Annotated[bool, typer.Option("--targeted", help="Aim at the data's targets.", rich_help_panel=ATTACK)]
Reject = Annotated[
    str | None,
    typer.Option(metavar="CLASS", help="The output, by number or name, that means 'abstain'.", rich_help_panel=ATTACK),
]
NoChecks = Annotated[
    bool, typer.Option("--no-checks", help="Skip the checks. The result is then not trusted.", rich_help_panel=ATTACK)
]


def number(text: str, name: str) -> float:
    """A whole number as an int, and a decimal or a fraction as a float."""
    try:
        value = fraction(text)
    except ValueError:
        raise InputError(f"{name} {text!r} is not a number; write it as in 0.5 or 8/255") from None
    return int(value) if value.denominator == 1 else float(value)


def numbers(text: str | None, name: str) -> Any:
    return None if text is None else [number(part, name) for part in text.split(",")]


def threat_of(norm: str, eps: str) -> "Threat":
    from squall.core import threats

    return threats.named(norm.lower(), float(number(eps, "--eps")))


def class_of(text: str | None, classes: list[str] | None) -> int | None:
    """An output's number, from its name or that number."""
    if text is None or text in (classes or ()):
        return None if text is None else (classes or []).index(text)
    if not text.isdecimal():
        raise InputError(f"--reject {text!r} is neither one of the model's class names nor an output's number")
    return int(text)


def refuse_alphabetical(classes: str | None) -> None:
    from squall.data.opening import ALPHABETICAL

    if classes == ALPHABETICAL:
        raise InputError("this command has no labels to sort; give --classes a file with a name a line")


def attack_of(text: str, source: "torch.nn.Module | None") -> "Attack":
    """From `name` or `name:key=value,key=value`."""
    from squall.attacks import ATTACKS, Transfer
    from squall.core.validation import one_of
    from squall.losses import LOSSES

    name, _, assignments = text.lower().partition(":")
    one_of(ATTACKS, attack=name)
    known = [field.name for field in dataclasses.fields(ATTACKS[name]) if field.init]
    settings: dict[str, Any] = {}
    for key, _, value in (part.strip().partition("=") for part in filter(None, assignments.split(","))):
        one_of([key for key in known if key not in ("surrogate", "source")], **{f"{name} setting": key})
        if key == "loss":
            one_of(LOSSES, loss=value)
        settings[key] = LOSSES[value] if key == "loss" else number(value, key)
    if ATTACKS[name] is Transfer:
        if source is None:
            raise InputError("the transfer attack needs a second model; give it with --source")
        settings["source"] = source
    return ATTACKS[name](**settings)


def classifier_of(spec: str, given: dict[str, Any], device: "torch.device") -> "Classifier":
    """The MODEL, with the defences that the command's options `given` add, on `device`."""
    from squall.data.opening import ALPHABETICAL, read_classes
    from squall.defenses.barrage import Barrage, barrages_in
    from squall.defenses.ensemble import Ensemble
    from squall.defenses.smoothing import Smoothing
    from squall.models import open_model
    from squall.nets.surrogate import Surrogates
    from squall.runtime.calling import in_front
    from squall.runtime.seeding import seeded

    with seeded(given.get("seed") or 0, "model"):  # a user's function may draw weights
        sizes = {key: numbers(given.get(key), f"--{key}") for key in ("mean", "std", "size")}
        found = open_model(spec, weights=given.get("weights"), net=given.get("net"), device=device, **sizes)
    if given.get("classes") not in (None, ALPHABETICAL):
        found = dataclasses.replace(found, classes=read_classes(Path(given["classes"]).expanduser()))
    module, depth, gradient = found.module, given.get("barrage"), given.get("gradient")
    if depth is not None and not barrages_in(module):
        module = in_front(Barrage(depth), module)
    barrages = barrages_in(module)
    if gradient and not barrages:
        raise InputError("--gradient is for a barrage, and this model has none; add one with --barrage")
    for barrage in barrages:
        barrage.k = barrage.k if depth is None else depth
        if gradient and Path(gradient).is_dir():
            barrage.surrogates, barrage.gradient = Surrogates.load(gradient), "learned"
        elif gradient:
            barrage.gradient = gradient
    if given.get("smoothing") is not None:
        module = Smoothing(module, given["smoothing"])
    if given.get("ensemble") is not None:
        module = Ensemble(module, given["ensemble"], given["combine"])
    return dataclasses.replace(found, module=module.to(device))


def images_of(given: dict[str, Any], classifier: "Classifier") -> "ImageSet":
    """All of DATA's test images, at the model's size and in its order of classes."""
    from squall.data import open_data
    from squall.data.opening import ALPHABETICAL
    from squall.models.attributes import attach
    from squall.runtime.calling import user_model

    alphabetical = given.get("classes") == ALPHABETICAL
    found = open_data(
        given["data"], "test", resize=classifier.resize, classes=ALPHABETICAL if alphabetical else classifier.classes
    )
    if given.get("classes") and found.classes:
        with user_model(classifier.module, found.load([0]), probe_randomness=False) as model:
            count, outputs = len(found.classes), model.classes
        # An output for abstaining has no folder. Any other that lacks one would shift the classes after it.
        if count > outputs or (alphabetical and count < outputs - bool(given.get("reject"))):
            raise InputError(
                f"--classes {given['classes']} gives {count} classes, and the model has {outputs} outputs; list its "
                "classes in a file, one a line"
            )
        attach(classifier.module, found.classes, None, None)
    return found


def command_line(context: typer.Context) -> str:
    """The command as it would be typed again."""
    words = context.command_path.split()
    for parameter in context.command.params:
        value, flag = context.params[parameter.name or ""], parameter.opts[0]
        if not flag.startswith("-"):
            words.append(str(value))
        elif value is True:
            words.append(flag)
        elif value != parameter.default and value is not None:
            words += [
                word for one in (value if isinstance(value, list | tuple) else [value]) for word in (flag, str(one))
            ]
    return shlex.join(words)
