"""One page that compares several audits."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from squall.reports import plots, summary
from squall.reports.audit import retry_axes
from squall.reports.exports import write_table
from squall.reports.page import write_page
from squall.results.figures import Difference, Figures


def verdict(results: Mapping[str, Figures], differences: Sequence[Difference]) -> str:
    top = differences[0]
    first, second = results[top.first], results[top.second]
    figures = f"{first.robust.value:.1%} against {second.robust.value:.1%}"
    if first.threat != second.threat:
        return (
            f"{top.first} at {first.threat} and {top.second} at {second.threat} keep {figures}, under unlike threats."
        )
    if not first.trusted:
        return f"At {first.threat}, {top.first} scores highest ({figures}), but its audit is not trusted."
    if top.robust.low > 0:
        return f"At {first.threat}, {top.first} keeps the most accuracy: {figures} for {top.second}."
    return f"At {first.threat}, {top.first} and {top.second} are too close to call: {figures}."


def table_row(result: Figures) -> dict[str, Any]:
    """A result's main figures, for a line of table.csv."""
    estimates = {"clean": result.clean, "robust": result.robust, "plain_pgd": result.plain_pgd}
    estimates |= {f"{name}_top5": estimate for name, estimate in result.top5.items()}
    extra = {"success": result.success, "wrong_accepted": result.wrong_accepted, "baseline": result.baseline}
    estimates |= {name: estimate for name, estimate in extra.items() if estimate}
    row: dict[str, Any] = {
        "images": result.settings["images"],
        "norm": result.threat.norm,
        "eps": float(result.threat.eps),
    }
    for name, estimate in estimates.items():
        row |= estimate.columns(name)
    return row | {"trusted": result.trusted}


def links(results: Mapping[str, Figures], folder: Path) -> dict[str, str]:
    """The way from `folder` to the report of each result that has been saved."""
    saved = {name: result.folder for name, result in results.items() if result.folder}
    return {name: Path(os.path.relpath(place / "report.html", folder)).as_posix() for name, place in saved.items()}


def write_comparison(results: Mapping[str, Figures], differences: Sequence[Difference], folder: Path) -> None:
    drawing, axes = plots.figure("Submissions of the same image", "Right every time, under attack")
    for name, result in results.items():
        plots.band(axes, list(result.retries["robust"]), list(result.retries["robust"].values()), name)
    retry_axes(axes)
    write_table(folder / "table.csv", [{"name": name} | table_row(result) for name, result in results.items()])
    write_page(
        folder / "report.html",
        "comparison.html",
        verdict=verdict(results, differences),
        results=results,
        differences=differences,
        scopes={name: summary.scope(result) for name, result in results.items()},
        points=summary.points,
        links=links(results, folder),
        retry_plot=plots.svg(drawing),
    )
