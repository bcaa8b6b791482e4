"""What the commands print. Progress goes to standard error, so that standard output can be piped."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from squall.evaluation.analyses.comparison import Comparison
    from squall.evaluation.result import Result


def console() -> Console:
    """Markup is off, since users' names may hold brackets."""
    return Console(markup=False, highlight=False, emoji=False)


@contextmanager
def progress_bar(title: str, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    stream = Console(stderr=True, quiet=not shown)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(
        *columns, console=stream, transient=True, speed_estimate_period=3600, disable=not stream.is_terminal
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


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


def print_results(title: str, results: "Mapping[str, Result]") -> None:
    table = Table(title, "Clean", "Under attack", "Trusted", box=None, pad_edge=False)
    for name, result in results.items():
        table.add_row(name, str(result.clean), str(result.robust), "yes" if result.trusted else "no")
    console().print(table)


def print_comparison(comparison: "Comparison") -> None:
    from squall.reports.comparison import verdict

    console().print(verdict(comparison.results, comparison.differences), style="bold")
    print_results("Model", comparison.results)


def print_place(title: str, path: object) -> None:
    console().print(f"{title}: {path}", soft_wrap=True)
