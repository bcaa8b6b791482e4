"""The page of a training run's curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from squall.core import threats
from squall.reports.page import write_page
from squall.reports.plots import INK, figure, legend, svg

History = Sequence[Mapping[str, Any]]


def write_curves(path: Path, history: History, config: Mapping[str, Any], stopped: str = "") -> None:
    """`history` has the rows of metrics.jsonl, `config` is config.json, and `stopped` says why a run ended early."""
    recipe, epoch = config["recipe"], config["epoch"]
    kept = history[epoch - 1]
    plots = {"loss": loss_plot, "clean": accuracy_plot, "noise": noise_plot, "radius": radius_plot}
    write_page(
        path,
        "curves.html",
        config=config,
        recipe=recipe,
        threat=str(threats.named(recipe["norm"], recipe["eps"])),
        kept=kept,
        done=len(history),
        stopped=stopped,
        plots={key: plot(history, epoch) for key, plot in plots.items() if key in kept},
    )


def by_epoch(label: str, history: History, kept: int) -> tuple[Figure, Axes]:
    drawing, axes = figure("Epoch", label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlim(0.5, len(history) + 0.5)
    axes.axvline(kept, color=INK, linewidth=0.8, linestyle=":")
    return drawing, axes


def line(axes: Axes, values: Sequence[float], **style: Any) -> None:
    axes.plot(range(1, len(values) + 1), values, marker="o" if len(values) <= 30 else "", markersize=3, **style)


def loss_plot(history: History, kept: int) -> Markup:
    drawing, axes = by_epoch("Training loss", history, kept)
    line(axes, [row["loss"] for row in history])
    return svg(drawing)


def accuracy_plot(history: History, kept: int) -> Markup:
    drawing, axes = by_epoch("Held-out accuracy", history, kept)
    for key, label in (("clean", "Clean"), ("attacked", "Under PGD")):
        if key in history[0]:
            line(axes, [row[key] for row in history], label=label, clip_on=False)
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend(axes)
    return svg(drawing)


def noise_plot(history: History, kept: int) -> Markup:
    drawing, axes = by_epoch("Size of the noise", history, kept)
    layers = list(history[0]["noise"])
    depth = ScalarMappable(Normalize(1, max(2, len(layers))), "viridis")
    for layer, colour in zip(layers, depth.to_rgba(np.arange(1, len(layers) + 1)), strict=True):
        line(axes, [row["noise"][layer] for row in history], color=colour, linewidth=1)
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    drawing.colorbar(depth, ax=axes, label="Layer", ticks=MaxNLocator(integer=True))
    return svg(drawing)


def radius_plot(history: History, kept: int) -> Markup:
    drawing, axes = by_epoch("Mean radius", history, kept)
    line(axes, [row["radius"] for row in history])
    return svg(drawing)
