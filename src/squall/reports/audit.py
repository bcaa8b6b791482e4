"""report.html: one audit on one page."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from squall.reports import plots, summary
from squall.reports.exports import most_frequent, picture
from squall.reports.page import write_page
from squall.results.figures import Figures
from squall.results.outcomes import LEAST_DISTANCE, PROGRESS_STEPS


def write_report(result: Figures, path: Path) -> None:
    write_page(
        path,
        "audit.html",
        result=result,
        about=result.about,
        verdict=summary.verdict(result),
        scope=summary.scope(result),
        preparation=summary.preparation(result.about.get("resize"), result.about["normalization"])
        if "normalization" in result.about
        else "",
        rows=summary.rows(result),
        overstated=summary.points(result.paired(result.outcomes.plain, result.outcomes.attacked)),
        trust=summary.trust(result),
        baseline=summary.baseline(result),
        least_distance=least_distance(result),
        retry_plot=plots.svg(retry_figure(result)) if result.random else None,
        progress_plot=progress_plot(result),
        examples=examples(result),
        command=result.about.get("command") or python_call(result),
    )


def least_distance(result: Figures) -> float | None:
    """The median over the images that are mostly right when clean."""
    distances = result.outcomes.evidence.get(LEAST_DISTANCE)
    right = result.outcomes.hits(result.outcomes.clean).mean(1) > 0.5
    return float(np.median(distances[right])) if distances is not None and right.any() else None


def retry_axes(axes: Axes) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_ylim(bottom=0)
    plots.legend(axes)


def retry_figure(result: Figures) -> Figure:
    drawing, axes = plots.figure("Submissions of the same image", "Right every time")
    for name, label in (("robust", "Under attack"), ("clean", "Clean")):
        plots.band(axes, list(result.retries[name]), list(result.retries[name].values()), label)
    retry_axes(axes)
    return drawing


def progress_plot(result: Figures) -> Markup | None:
    correct, active = result.extras["progress"].numpy()
    if not (count := int(np.count_nonzero(active))):
        return None
    drawing, axes = plots.figure("Steps an image, on average", "Images still right")
    shares = correct[:count] / result.settings["images"]
    axes.plot(
        PROGRESS_STEPS[:count], shares, marker="o" if count == 1 else "", label="On the attack's draws", clip_on=False
    )
    axes.axhline(result.resisted.mean(), color=plots.INK, linestyle="--", linewidth=1, label="Scored")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(bottom=0)
    plots.legend(axes)
    return plots.svg(drawing)


def data_url(image: Tensor) -> str:
    encoded = io.BytesIO()
    picture(image).save(encoded, "png")
    return "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()


def examples(result: Figures) -> list[dict[str, Any]]:
    rows, outcomes, attacked = result.extras["example_rows"].tolist(), result.outcomes, torch.empty(0)
    batches = result.read_adversarial()
    while len(attacked) <= max(rows):
        attacked = torch.cat([attacked, next(batches)])

    def answer(predictions: np.ndarray) -> str:
        top = most_frequent(predictions)
        return summary.class_name(result, top) + (f" ({np.mean(predictions == top):.0%})" if result.random else "")

    shown = []
    for row, clean in zip(rows, result.extras["example_images"], strict=True):
        change = attacked[row] - clean
        largest = float(change.abs().max())
        shown.append(
            {
                "name": summary.image_name(result, row),
                "label": summary.class_name(result, int(outcomes.labels[row])),
                "pictures": [
                    (data_url(clean), "Clean", answer(outcomes.clean[row])),
                    (
                        data_url(0.5 + change / (2 * largest or 1)),
                        "Change",
                        f"x {0.5 / largest:.0f}" if largest else "none",
                    ),
                    (data_url(attacked[row]), "Attacked", answer(outcomes.attacked[row])),
                ],
            }
        )
    return shown


def python_call(result: Figures) -> str:
    settings, threat = result.settings, result.threat
    built_in = "name" not in settings["threat"]
    arguments = [
        f"threat=squall.{type(threat).__name__}({threat.eps!r})" if built_in else "threat=threat",
        f"effort={settings['effort']!r}",
    ]
    arguments += [f"seed={settings['seed']}", f"batch_size={settings['batch_size']}"]
    options = {
        f"attack=[{', '.join(settings['attacks'])}]": settings["attacks"],
        "targets=targets": settings["targets"],
        "source=source": settings["source"],
        "candidates=candidates": settings.get("candidates"),
        f"reject={settings.get('reject')}": settings.get("reject") is not None,
        f"restrict={settings.get('restrict')}": settings.get("restrict"),
        "check=False": settings.get("checks") == [],
        "repair=False": not settings["repair"],
        "png=True": settings["png"],
    }
    arguments += [text for text, given in options.items() if given]
    return f"squall.audit(model, images, labels, {', '.join(arguments)})"
