"""One page that compares several audits."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from squall.evaluation.analyses.comparison import Comparison
from squall.evaluation.result import Result
from squall.reports import plots, summary
from squall.reports.audit import retry_axes
from squall.reports.exports import write_table
from squall.reports.page import write_page
from squall.runtime import files


def verdict(comparison: Comparison) -> str:
    top = comparison.differences[0]
    first, second = comparison.results[top.first], comparison.results[top.second]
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


def table_row(result: Result) -> dict[str, Any]:
    """A result's main figures, for a line of table.csv."""
    estimates = {"clean": result.clean, "robust": result.robust, "plain_pgd": result.plain_pgd}
    estimates |= {f"{name}_top5": estimate for name, estimate in result.top5.items()}
    estimates |= {"success": result.success} if result.success else {}
    row: dict[str, Any] = {"images": result.settings["images"], **result.settings["threat"]}
    for name, estimate in estimates.items():
        row |= estimate.columns(name)
    return row | {"trusted": result.trusted}


def links(results: Mapping[str, Result], folder: Path) -> dict[str, str]:
    """The way from `folder` to the report of each result that has been saved."""
    saved = {name: result.folder for name, result in results.items() if result.folder}
    return {name: Path(os.path.relpath(place / "report.html", folder)).as_posix() for name, place in saved.items()}


def write_comparison(comparison: Comparison, folder: Path, reserved: bool = False) -> None:
    """claimed: the caller has already reserved `folder` for its run."""
    results = comparison.results
    if not reserved:
        files.reserve(folder, {"compared": sorted(results)}, ("report.html", "table.csv"))
    drawing, axes = plots.figure("Submissions of the same image", "Right every time, under attack")
    for name, result in results.items():
        plots.band(axes, list(result.retries["robust"]), list(result.retries["robust"].values()), name)
    retry_axes(axes)
    write_table(folder / "table.csv", [{"name": name} | table_row(result) for name, result in results.items()])
    write_page(
        folder / "report.html",
        "comparison.html",
        verdict=verdict(comparison),
        comparison=comparison,
        scopes={name: summary.scope(result) for name, result in results.items()},
        points=summary.points,
        links=links(results, folder),
        retry_plot=plots.svg(drawing),
    )
