"""What the commands print. Progress goes to standard error, so that standard output can be piped."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from squall.evaluation.analyses.comparison import Comparison
    from squall.evaluation.result import Result
    from squall.nets.pretrained import Classifier
    from squall.results.figures import Figures


def console() -> Console:
    """Markup is off, since users' names may hold brackets."""
    return Console(markup=False, highlight=False, emoji=False)


def print_preparation(classifier: "Classifier", file: TextIO | None = None) -> None:
    from squall.models.attributes import normalization
    from squall.reports.summary import preparation

    resize = asdict(classifier.resize) if classifier.resize else None
    if os.environ.get("RANK", "0") == "0":
        print(preparation(resize, normalization(classifier.module)), file=file, flush=True)


def print_result(result: "Result") -> None:
    from squall.reports import summary

    out, table = console(), Table("Accuracy (95% interval)", "Clean", "Under attack", box=None, pad_edge=False)
    for row in summary.rows(result):
        table.add_row(row.title, str(row.clean or ""), str(row.attacked or ""))
    out.print(summary.verdict(result), style="bold" if result.trusted else "bold red")
    out.print(summary.scope(result), "", table, "", sep="\n")
    if baseline := summary.baseline(result):
        out.print(baseline, "", sep="\n")
    for finding in result.findings:
        out.print(Text.assemble((finding.name, "red" if finding.doubt else "yellow"), ": ", finding.message))
    out.print(summary.trust(result))


def print_results(title: str, results: "Mapping[str, Figures]") -> None:
    table = Table(title, "Clean", "Under attack", "Trusted", box=None, pad_edge=False)
    for name, result in results.items():
        table.add_row(name, str(result.clean), str(result.robust), "yes" if result.trusted else "no")
    console().print(table)


def print_comparison(comparison: "Comparison") -> None:
    from squall.reports.comparison import verdict

    console().print(verdict(comparison), style="bold")
    print_results(
        "Model", {name: comparison.results[name] for names in comparison.grid.values() for name in names.values()}
    )


def print_place(title: str, path: object) -> None:
    console().print(f"{title}: {path}", soft_wrap=True)
