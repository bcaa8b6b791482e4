"""Several audits of the same images, side by side."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from squall.core import stats
from squall.core.errors import InputError
from squall.evaluation.analyses.sweeps import Sweep
from squall.evaluation.result import Result
from squall.reports.tables import arrow_table, comparison_rows
from squall.results.comparison import Compared, Difference
from squall.runtime import files

if TYPE_CHECKING:
    import pyarrow
    from matplotlib.figure import Figure

Audits = Result | Sweep | Sequence[Result | Sweep]
WRITES = ("report.html", "table.*", "plot*.svg", "plot*.pdf", "retries.*")
# Two audits are paired only if they agree in these settings, which make up the question that they answer.
QUESTION = ("threat", "targets", "reject", "restrict")


class Comparison(Compared):
    """What `compare` returns."""

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(self.grid)} at {', '.join(self.threats)}>"

    def _repr_html_(self) -> str:
        from squall.reports.notebook import comparison_html  # Matplotlib is slow to import

        return comparison_html(self)

    def to_arrow(self) -> "pyarrow.Table":
        """The rows of table.csv."""
        return arrow_table(comparison_rows(self))

    def figure(self) -> "Figure":
        """The plot of plot.svg: accuracy by radius or, at a single one, by model."""
        from squall.reports.comparison import accuracy_figures

        return next(iter(accuracy_figures(self).values()))

    def save(self, folder: str | Path) -> None:
        """Write report.html; the table as CSV, Markdown and LaTeX; and the plots as SVG and PDF."""
        from squall.reports.comparison import write_comparison

        folder = Path(folder).expanduser()
        parts = {name: result.settings for name, result in self.results.items()}
        with files.reserved(folder, {"compared": sorted(self.results), "parts": parts}, WRITES):
            write_comparison(self, folder)


def gap(first: Result, second: Result, part: str) -> stats.Estimate:
    """The paired difference in accuracy on the "clean" or the "attacked" images."""
    a, b = (result.outcomes.hits(getattr(result.outcomes, part)) for result in (first, second))
    return stats.difference(a, first.settings["batch_size"], b, second.settings["batch_size"])


def compare(results: Mapping[str, Audits]) -> Comparison:
    """Compare named models. Each has a result, a sweep, or a list of these.

    All must be of the same images, which is what makes small differences visible. Only audits under one threat are
    paired. In a sweep over another setting than the radius, each value counts as a model.
    """
    entries = [entry for model, audits in results.items() for entry in by_model(str(model), audits)]
    if len(entries) < 2:
        raise InputError(f"a comparison needs two audits or more, not {len(entries)}")
    named, models = dict[str, Result](), {}
    for model, result in entries:
        name = model if sum(other == model for other, _ in entries) == 1 else f"{model} at {result.threat}"
        if name in named:
            raise InputError(f"there are two audits of {name}; give them different names")
        if result.settings["data"] != entries[0][1].settings["data"]:
            raise InputError(
                f"{entries[0][0]} and {name} were audited on different images, so they cannot be paired; "
                "give both the same data, size, limit and seed"
            )
        named[name], models[name] = result, model

    ranked: dict[str, Any] = dict(sorted(named.items(), key=lambda item: -item[1].robust.value))
    differences = [
        Difference(name, other, gap(first, second, "clean"), gap(first, second, "attacked"))
        for (name, first), (other, second) in combinations(ranked.items(), 2)
        if all(first.settings.get(key) == second.settings.get(key) for key in QUESTION)
    ]
    return Comparison(ranked, differences, models)


def by_model(model: str, audits: Audits) -> Iterator[tuple[str, Result]]:
    if isinstance(audits, Result):
        yield model, audits
    elif isinstance(audits, Sweep):
        for value, result in audits.results.items():
            yield model if audits.over == "eps" else f"{model}, {audits.over} = {value:g}", result
    elif isinstance(audits, list | tuple):
        yield from (entry for each in audits for entry in by_model(model, each))
    else:
        raise InputError(f"{model} is a {type(audits).__name__}; give a result or a sweep, as from Result.load(folder)")
