"""Several audits of the same images, side by side."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from squall.core import stats
from squall.core.errors import InputError
from squall.evaluation.result import Result
from squall.results.figures import Difference
from squall.runtime import files


@dataclass(frozen=True)
class Comparison:
    """`results` are in order of robust accuracy, the highest first, and `differences` holds each pair once."""

    results: dict[str, Result]
    differences: list[Difference]

    def save(self, folder: str | Path) -> None:
        """Write report.html and table.csv."""
        from squall.reports.comparison import write_comparison  # Matplotlib is slow to import

        folder = Path(folder).expanduser()
        parts = {name: result.settings for name, result in self.results.items()}
        with files.reserved(folder, {"compared": sorted(self.results), "parts": parts}, ("report.html", "table.csv")):
            write_comparison(self.results, self.differences, folder)


def gap(first: Result, second: Result, part: str) -> stats.Estimate:
    """The paired difference in accuracy on the "clean" or the "attacked" images."""
    a, b = (result.outcomes.hits(getattr(result.outcomes, part)) for result in (first, second))
    return stats.difference(a, first.settings["batch_size"], b, second.settings["batch_size"])


def compare(results: Mapping[str, Result]) -> Comparison:
    """Compare named audits. They must be of the same images, which is what makes small differences visible."""
    if len(results) < 2:
        raise InputError(f"a comparison needs two audits or more, not {len(results)}")
    ranked = dict(sorted(results.items(), key=lambda item: -item[1].robust.value))

    differences = []
    for (name, first), (other, second) in combinations(ranked.items(), 2):
        if first.settings["data"] != second.settings["data"]:
            raise InputError(
                f"{name} and {other} were audited on different images, so they cannot be paired; "
                "give both the same data, size, limit and seed"
            )
        differences.append(Difference(name, other, gap(first, second, "clean"), gap(first, second, "attacked")))
    return Comparison(ranked, differences)
