"""What a result, a sweep or a comparison shows of itself in a notebook. It takes the notebook's own styles."""

from collections.abc import Mapping
from typing import Any

from squall.reports import plots, summary
from squall.reports.comparison import accuracy_figures, verdict
from squall.reports.page import environment
from squall.reports.sweeps import sweep_figure
from squall.reports.tables import paper_table
from squall.results.comparison import Compared
from squall.results.figures import Figures


def macros() -> Any:
    return environment().get_template("notebook.html").module


def result_html(result: Figures) -> str:
    return str(macros().result(result, summary))


def sweep_html(over: str, results: Mapping[float, Figures]) -> str:
    return str(macros().sweep(over, results, plots.data_url(sweep_figure(over, results))))


def comparison_html(compared: Compared) -> str:
    pictures = [plots.data_url(drawing) for drawing in accuracy_figures(compared).values()]
    return str(macros().comparison(verdict(compared), paper_table(compared), pictures))
