"""The tables and plots of sweeps and of gradient statistics."""

from collections.abc import Mapping
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from squall.reports import plots
from squall.reports.exports import write_table
from squall.reports.tables import sweep_rows
from squall.results.figures import Figures

AXES = {"steps": "Attack steps", "draws": "Draws a step", "k": "Transforms (k)", "members": "Members"}


def write_sweep(over: str, found: Mapping[float, Figures], folder: Path) -> None:
    write_table(folder / "table.csv", sweep_rows(over, found))
    plots.save(sweep_figure(over, found), folder / "plot.png")


def sweep_figure(over: str, found: Mapping[float, Figures]) -> Figure:
    values, results = list(found), list(found.values())
    scale, title = results[0].threat.axis if over == "eps" else (1, AXES[over])
    places = [scale * value for value in values]
    drawing, axes = plots.figure(title, "Accuracy")
    plots.band(axes, places, [result.robust for result in results], "Under attack")
    plots.band(axes, places, [result.clean for result in results], "Clean")
    if results[0].success is not None:
        plots.band(axes, places, [result.success for result in results if result.success], "Target reached")
    plots.mark_doubted(
        axes, [(place, r.robust.value) for place, r in zip(places, results, strict=True) if not r.trusted]
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=over != "eps"))
    axes.set_ylim(bottom=0)
    plots.legend(axes)
    return drawing


def write_gradients(
    summary: Mapping[str, Mapping[str, float]], norms: torch.Tensor, cosines: torch.Tensor, folder: Path
) -> None:
    write_table(folder / "table.csv", [{"of": name, **figures} for name, figures in summary.items()])
    curves = [
        ("norm", "L2 norm of the gradient", 1, norms),
        ("cosine", "|cos| with the step before", 2, cosines),
    ]
    rows = []
    for name, title, first, values in curves:
        steps = range(first, first + values.shape[1])
        means, (low, high) = values.mean(0), values.quantile(torch.tensor([0.25, 0.75], dtype=values.dtype), dim=0)
        drawing, axes = plots.figure("Step", title)
        axes.plot(steps, means, label="Mean, with the middle half of the images")
        axes.fill_between(steps, low, high, alpha=0.14, linewidth=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylim(bottom=0)
        plots.legend(axes)
        plots.save(drawing, folder / f"{name}s.png")
        columns = zip(steps, means.tolist(), low.tolist(), high.tolist(), strict=True)
        rows += [
            dict(zip(("of", "step", "mean", "lower_quartile", "upper_quartile"), (name, *c), strict=True))
            for c in columns
        ]
    write_table(folder / "by_step.csv", rows)
