"""`squall predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from squall.cli import display
from squall.cli import options as o
from squall.core.errors import InputError


def predict(
    context: typer.Context,
    model: o.Model,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    draws: Annotated[int, typer.Option(help="Calls for each image. The answer is their vote.")] = 16,
    seed: Annotated[int | None, typer.Option(help="Fix the draws. By default they are unpredictable.")] = None,
    device: o.Device = None,
    weights: o.Weights = None,
    classes: o.Classes = None,
    net: o.Net = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    barrage: o.Depth = None,
    ensemble: o.Members = None,
    combine: o.Combine = "softmax",
) -> None:
    """Classify images. Prints the file, the class, and the share of the calls that gave it."""
    from squall.data import read_image
    from squall.evaluation.scoring import votes
    from squall.runtime.processes import pick_device

    o.refuse_alphabetical(classes)
    paths = [path for given in images for path in files_in(given)]
    classifier = o.classifier_of(model, context.params, pick_device(device))
    names = dict(enumerate(classifier.classes or ())) | {-1: "no answer"}
    answers = votes(classifier.module, (read_image(path, classifier.resize) for path in paths), draws, seed)
    for path, (number, share) in zip(paths, answers, strict=True):
        print(f"{path}\t{names.get(number, number)}\t{share:.0%}")
    display.print_preparation(classifier, sys.stderr)


def files_in(path: Path) -> list[Path]:
    from squall.data.walking import images_below

    if not (found := [path / name for name in images_below(path)] if path.is_dir() else [path]):
        raise InputError(f"{path} holds no images; give image files, or a folder that has some")
    return found
