"""Plots in one style, for pages and files. Matplotlib's global settings and backend are left alone."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from squall.core.stats import Estimate
from squall.runtime import files

COLOURS = ("#1f5fa8", "#c8501e", "#2e7d5b", "#7a4fa3", "#a07800", "#5b6572", "#b23a6f")
INK = "#3c4452"
DPI = 160


class Drawing(Figure):
    """Shows itself in a notebook, which a figure made without pyplot does not."""

    def _repr_png_(self) -> bytes:
        return png(self)


def figure(xlabel: str = "", ylabel: str = "", size: tuple[float, float] = (4.8, 3.1)) -> tuple[Figure, Axes]:
    drawing = Drawing(size, layout="constrained")
    axes = drawing.add_subplot()
    axes.set_prop_cycle(color=COLOURS)
    axes.set_xlabel(xlabel, color=INK)
    axes.set_ylabel(ylabel, color=INK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#aab2bd")
    axes.tick_params(colors=INK, labelsize=9)
    axes.grid(axis="y", color="#e6e9ee")
    return drawing, axes


def band(axes: Axes, places: Sequence[float], estimates: Sequence[Estimate], label: str) -> None:
    """A line of shares with their intervals around it."""
    (line,) = axes.plot(places, [e.value for e in estimates], marker="o", markersize=4, label=label, clip_on=False)
    axes.fill_between(
        places, [e.low for e in estimates], [e.high for e in estimates], color=line.get_color(), alpha=0.14, linewidth=0
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def mark_doubted(axes: Axes, points: Sequence[tuple[float, float]]) -> None:
    if points:
        axes.plot(*zip(*points, strict=True), "x", color="black", markersize=8, label="Not trusted", clip_on=False)


def legend(axes: Axes) -> None:
    """A legend above the plot, whose labels stay text even where they hold a dollar sign or start with `_`."""
    lines = [line for line in axes.get_lines() if not str(line.get_label()).startswith("_child")]
    labels = [str(line.get_label()).replace("$", r"\$") for line in lines]
    columns = 3 if sum(map(len, labels)) < 40 else 2 if max(map(len, labels), default=0) < 24 else 1
    axes.legend(lines, labels, frameon=False, fontsize=9, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns)


def svg(drawing: Figure) -> Markup:
    """The figure as an element of a page."""
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "squall"}):
        drawing.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def save(drawing: Figure, path: Path) -> None:
    """A PDF embeds TrueType fonts, as publishers ask. No file has a date, so the same plot is the same file."""
    undated = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}.get(path.suffix)
    with files.replacing(path) as partial, matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "squall"}):
        drawing.savefig(partial, dpi=DPI, metadata=undated)


def data_url(drawing: Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(png(drawing)).decode()


def png(drawing: Figure) -> bytes:
    drawing.savefig(encoded := io.BytesIO(), format="png", dpi=DPI)
    return encoded.getvalue()
