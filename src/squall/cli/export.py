"""`squall export`."""

from pathlib import Path
from typing import Annotated

import typer

from squall.cli import display
from squall.cli import options as o


def export(
    context: typer.Context,
    model: o.Model,
    out: Annotated[Path, typer.Option(help="FILE.pt2 or FILE.onnx.")],
    weights: o.Weights = None,
    classes: o.Classes = None,
    net: o.Net = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    smoothing: Annotated[float | None, o.about_model("Put Gaussian noise of this deviation in front.")] = None,
    barrage: Annotated[int | None, typer.Option(hidden=True)] = None,
    ensemble: o.Members = None,
    combine: o.Combine = "softmax",
) -> None:
    """Write a model, with its randomness alive, as a file that runs without Squall."""
    import torch

    import squall
    from squall.models.attributes import attach

    o.refuse_alphabetical(classes)
    classifier = o.classifier_of(model, context.params, torch.device("cpu"))
    attach(classifier.module, classifier.classes, classifier.resize, None)
    checked = squall.export(classifier.module, out)
    display.print_preparation(classifier)
    display.console().print(checked)
    display.print_place("Model", out)
