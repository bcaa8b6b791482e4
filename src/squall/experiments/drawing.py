"""An experiment's plot, drawn from the lines of its table."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, ScalarFormatter
from PIL import Image

from squall.experiments.parts import Experiment
from squall.experiments.tables import Line, estimate_in
from squall.reports import plots
from squall.reports.sweeps import AXES
from squall.runtime import files

TITLES = AXES | {"radius": "L∞ radius, in 255ths", "rank": "Rank of the noise"}
MEASURES = {"": "accuracy", "_top5": "top-5 accuracy", "_success": "target reached"}
STATISTICS = {"norm": "Mean L2 norm of the gradient", "cosine": "Mean |cos| with the step before"}


def draw(experiment: Experiment, lines: Sequence[Line], path: Path) -> None:
    if experiment.measures in STATISTICS:
        plots.save(gradient_curves(lines, experiment.measures), path)
    elif experiment.axis:
        tile(list(accuracy_curves(lines, experiment.axis)), path)
    else:
        plots.save(dots(lines), path)


def grouped(lines: Sequence[Line], *columns: str) -> dict[tuple[Any, ...], list[Line]]:
    groups: dict[tuple[Any, ...], list[Line]] = {}
    for line in lines:
        groups.setdefault(tuple(line[column] for column in columns), []).append(line)
    return groups


def curve(axes: Axes, lines: Sequence[Line], axis: str, column: str, label: str) -> None:
    estimates = {line[axis]: estimate_in(line, column) for line in lines}
    plots.band(axes, list(estimates), list(estimates.values()), label)


def marks(axes: Axes, points: Sequence[tuple[float, float]], marker: str, label: str) -> None:
    if points:
        axes.plot(*zip(*points, strict=True), marker, color="black", fillstyle="none", label=label, clip_on=False)


def finish(axes: Axes, lines: Sequence[Line], axis: str, published: str) -> None:
    marks(axes, [(line[axis], line[published]) for line in lines if published in line], "D", "Published")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_ylim(bottom=0)
    plots.legend(axes)


def accuracy_curves(lines: Sequence[Line], axis: str) -> Iterator[Figure]:
    """A panel for each model and measure."""
    for (model, targeted), own in grouped(lines, "model", "targeted").items():
        for suffix in ("_success",) if targeted else ("", "_top5") if "audit_top5" in own[0] else ("",):
            drawing, axes = plots.figure(TITLES[axis], MEASURES[suffix].capitalize(), (4.8, 3.6))
            drawing.suptitle(f"{model} ({own[0]['run']} run, {own[0]['images']} images)", color=plots.INK, size=10)
            curve(axes, own, axis, f"audit{suffix}", "Audit")
            for (attack,), attacked in grouped(own, "attack").items():
                curve(axes, attacked, axis, f"paper{suffix}", attack)
            if not targeted:
                curve(axes, own, axis, f"clean{suffix}", "Clean")
            doubted = [(line[axis], line[f"audit{suffix}"]) for line in own if not line["trusted"]]
            marks(axes, doubted, "x", "Not trusted")
            finish(axes, own, axis, f"published_attacked{suffix}")
            yield drawing


def gradient_curves(lines: Sequence[Line], of: str) -> Figure:
    drawing, axes = plots.figure(TITLES["k"], STATISTICS[of])
    for (attack,), own in grouped(lines, "attack").items():
        curve(axes, own, "k", "mean", attack)
    axes.yaxis.set_major_formatter(ScalarFormatter())
    finish(axes, lines, "k", "published_mean")
    if of == "norm":  # norms span orders of magnitude, both over k and between networks
        axes.set_ylim(bottom=min(line["mean"] for line in lines) / 3)
        axes.set_yscale("log")
        axes.set_ylim(top=2 * axes.get_ylim()[1])
    return drawing


def dots(lines: Sequence[Line]) -> Figure:
    drawing, axes = plots.figure("Accuracy", size=(7.5, 1.4 + 0.45 * len(lines)))
    for shift, column, label in ((0.2, "audit", "Audit"), (0, "paper", "Paper's attack"), (-0.2, "clean", "Clean")):
        places, found = [place + shift for place in range(len(lines))], [estimate_in(line, column) for line in lines]
        (points,) = axes.plot([e.value for e in found], places, "o", markersize=4, label=label, clip_on=False)
        axes.hlines(places, [e.low for e in found], [e.high for e in found], points.get_color(), linewidth=1)
    for column, shift, marker in (("attacked", 0, "D"), ("clean", -0.2, "s")):
        key = f"published_{column}"
        marks(
            axes,
            [(line[key], n + shift) for n, line in enumerate(lines) if key in line],
            marker,
            f"Published, {column}",
        )
    marks(axes, [(line["audit"], n + 0.2) for n, line in enumerate(lines) if not line["trusted"]], "x", "Not trusted")
    names = [f"{line['model']}\n{line['attack']}, {line['run']} run, seed {line['training_seed']}" for line in lines]
    axes.set_yticks(range(len(lines)), names)
    axes.set(xlim=(0, 1), ylim=(len(lines) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    plots.legend(axes)
    return drawing


def tile(panels: Sequence[Figure], path: Path) -> None:
    """Panels of one size, as one picture."""
    pictures = []
    for panel in panels:
        panel.savefig(buffer := io.BytesIO(), dpi=130)
        pictures.append(Image.open(buffer))
    (width, height), columns = pictures[0].size, 2 if len(panels) == 4 else min(len(panels), 3)
    sheet = Image.new("RGB", (columns * width, -(-len(panels) // columns) * height), "white")
    for place, picture in enumerate(pictures):
        sheet.paste(picture, (place % columns * width, place // columns * height))
    with files.replacing(path) as partial:
        sheet.save(partial)
