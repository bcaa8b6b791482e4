"""`squall predict`."""

import secrets
from pathlib import Path
from typing import Annotated

import typer

from squall.cli import options as o


def predict(
    context: typer.Context,
    model: o.Model,
    images: Annotated[list[Path], typer.Argument(help="Image files.")],
    draws: Annotated[int, typer.Option(help="Calls for each image. The answer is their vote.")] = 16,
    seed: Annotated[int | None, typer.Option(help="Fix the draws. By default they are unpredictable.")] = None,
    device: o.Device = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    barrage: o.Depth = None,
    ensemble: o.Members = None,
    combine: o.Combine = "softmax",
) -> None:
    """Classify images. Prints the file, the class, and the share of the calls that gave it."""
    from squall.data import read_image
    from squall.evaluation.scoring import vote
    from squall.runtime.processes import pick_device

    classifier = o.classifier_of(model, context.params, pick_device(device))
    for path in images:
        image = read_image(path, classifier.resize)
        number, share = vote(classifier.module, image, draws, secrets.randbits(62) if seed is None else seed)
        name = "no answer" if number < 0 else classifier.classes[number] if classifier.classes else number
        print(f"{path}\t{name}\t{share:.0%}")
