"""The page, tables and plots that compare several audits."""

import os
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from squall.reports import markup, plots, summary
from squall.reports.audit import retry_axes
from squall.reports.exports import write_table
from squall.reports.page import write_page
from squall.reports.tables import comparison_rows, paper_table
from squall.results.comparison import Compared
from squall.results.figures import Figures
from squall.runtime import files

# A name in a plot is cut to this many characters, which leaves the axes room.
LONGEST_LABEL = 40


def main_threat(compared: Compared) -> str:
    """The largest radius among those that the most models met."""
    return max(reversed(compared.threats), key=lambda threat: sum(threat in names for names in compared.grid.values()))


def verdict(compared: Compared) -> str:
    threat, results = main_threat(compared), compared.results
    if (
        top := next((each for each in compared.differences if str(results[each.first].threat) == threat), None)
    ) is None:
        return "No two of these audits share a threat and a goal, so none are paired."
    first, second = compared.models[top.first], compared.models[top.second]
    figures = f"{results[top.first].robust.value:.1%} against {results[top.second].robust.value:.1%}"
    if not results[top.first].trusted:
        return f"At {threat}, {first} scores highest ({figures}), but its audit is not trusted."
    if top.robust.low > 0:
        return f"At {threat}, {first} keeps the most accuracy: {figures} for {second}."
    return f"At {threat}, {first} and {second} are too close to call: {figures}."


def accuracy_figures(compared: Compared) -> dict[str, Figure]:
    """A plot for each norm."""
    by_norm: dict[str, dict[str, list[Figures]]] = {}
    for model, names in compared.grid.items():
        for result in map(compared.results.__getitem__, names.values()):
            by_norm.setdefault(result.threat.norm, {}).setdefault(model, []).append(result)
    return {
        norm: (by_radius if any(len(results) > 1 for results in models.values()) else by_model)(models)
        for norm, models in by_norm.items()
    }


def by_radius(models: Mapping[str, list[Figures]]) -> Figure:
    scale, title = next(iter(models.values()))[0].threat.axis
    drawing, axes = plots.figure(title, "Accuracy under attack")
    doubted = []
    for model, results in models.items():
        places = [scale * float(result.threat.eps) for result in results]
        plots.band(axes, places, [result.robust for result in results], model[:LONGEST_LABEL])
        doubted += [(place, r.robust.value) for place, r in zip(places, results, strict=True) if not r.trusted]
    plots.mark_doubted(axes, doubted)
    axes.set_ylim(bottom=0)
    plots.legend(axes)
    return drawing


def by_model(models: Mapping[str, list[Figures]]) -> Figure:
    results = [found[0] for found in models.values()]
    alike = len({str(result.threat) for result in results}) == 1
    drawing, axes = plots.figure("Accuracy", size=(4.8, 1.2 + 0.4 * len(models)))
    for label, name in (
        (f"Under attack at {results[0].threat}" if alike else "Under attack", "robust"),
        ("Clean", "clean"),
    ):
        estimates = [getattr(result, name) for result in results]
        (line,) = axes.plot([each.value for each in estimates], range(len(results)), "o", label=label, clip_on=False)
        ends = [each.low for each in estimates], [each.high for each in estimates]
        axes.hlines(range(len(results)), *ends, color=line.get_color(), alpha=0.4, linewidth=3)
    plots.mark_doubted(axes, [(result.robust.value, row) for row, result in enumerate(results) if not result.trusted])
    labels = [m[:LONGEST_LABEL] + ("" if alike else f" at {r.threat}") for m, r in zip(models, results, strict=True)]
    axes.set_yticks(range(len(results)), labels, parse_math=False)
    axes.set(xlim=(0, 1), ylim=(len(results) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    plots.legend(axes)
    return drawing


def retry_figure(results: Mapping[str, Figures]) -> Figure:
    drawing, axes = plots.figure("Submissions of the same image", "Right every time, under attack")
    for name, result in results.items():
        plots.band(axes, list(result.retries["robust"]), list(result.retries["robust"].values()), name[:LONGEST_LABEL])
    retry_axes(axes)
    return drawing


def links(results: Mapping[str, Figures], folder: Path) -> dict[str, str]:
    """The way from `folder` to the report of each result that has been saved."""
    saved = {name: result.folder for name, result in results.items() if result.folder}
    return {name: Path(os.path.relpath(place / "report.html", folder)).as_posix() for name, place in saved.items()}


def write_comparison(compared: Compared, folder: Path) -> None:
    table, threat = paper_table(compared), main_threat(compared)
    write_table(folder / "table.csv", comparison_rows(compared))
    files.write_text(folder / "table.md", markup.markdown(table))
    files.write_text(folder / "table.tex", markup.latex(table))

    featured = {name: result for name, result in compared.results.items() if str(result.threat) == threat}
    by_norm = accuracy_figures(compared).items()
    drawings = {f"plot-{norm}" if place else "plot": drawing for place, (norm, drawing) in enumerate(by_norm)}
    retries = retry_figure({compared.models[name]: result for name, result in featured.items()})
    for name, drawing in (drawings | {"retries": retries}).items():
        for kind in ("svg", "pdf"):
            plots.save(drawing, folder / f"{name}.{kind}")
    write_page(
        folder / "report.html",
        "comparison.html",
        verdict=verdict(compared),
        compared=compared,
        table=table,
        threat=threat,
        featured=featured,
        scope=summary.scope,
        points=summary.points,
        links=links(compared.results, folder),
        plots=[plots.svg(drawing) for drawing in drawings.values()],
        retry_plot=plots.svg(retries),
    )
