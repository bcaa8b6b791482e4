"""Results as rows of numbers, and a comparison as the table of a paper."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from squall.core.stats import Estimate
from squall.results.comparison import Compared
from squall.results.figures import Figures

if TYPE_CHECKING:
    import pyarrow

# The retries that tables quote. Every effort scores adversarial images on more draws than this.
RETRIES = 10
DOUBTED = "Not trusted: the true figure may be far lower."


def table_row(result: Figures) -> dict[str, Any]:
    """A result's main figures, for a line of table.csv."""
    estimates = {"clean": result.clean, "robust": result.robust, "plain_pgd": result.plain_pgd}
    estimates |= {f"{name}_top5": estimate for name, estimate in result.top5.items()}
    extra = {"success": result.success, "wrong_accepted": result.wrong_accepted, "baseline": result.baseline}
    extra |= {"vote": result.vote["robust"], f"retries_{RETRIES}": with_retries(result)}
    estimates |= {name: estimate for name, estimate in extra.items() if estimate}
    row: dict[str, Any] = {
        "images": result.settings["images"],
        "norm": result.threat.norm,
        "eps": float(result.threat.eps),
    }
    for name, estimate in estimates.items():
        row |= estimate.columns(name)
    return row | {"trusted": result.trusted}


def with_retries(result: Figures, clean: bool = False) -> Estimate | None:
    draws = (result.outcomes.clean if clean else result.outcomes.attacked).shape[1]
    return result.with_retries(RETRIES, clean=clean) if draws >= RETRIES else None


def sweep_rows(over: str, results: Mapping[float, Figures]) -> list[dict[str, Any]]:
    return [{over: value} | table_row(result) for value, result in results.items()]


def comparison_rows(compared: Compared) -> list[dict[str, Any]]:
    """A row for each result, with its paired difference from the first model."""
    rows = []
    for name, result in compared.results.items():
        rows.append({"name": compared.models[name]} | table_row(result))
        if difference := compared.from_reference(name):
            rows[-1] |= {"difference_from": compared.reference} | difference.robust.columns("difference")
            rows[-1] |= difference.clean.columns("clean_difference")
    return rows


def arrow_table(rows: Iterable[Mapping[str, Any]]) -> "pyarrow.Table":
    import pyarrow

    rows = list(rows)
    names = dict.fromkeys(name for row in rows for name in row)
    return pyarrow.table({name: [row.get(name) for row in rows] for name in names})


@dataclass(frozen=True)
class Cell:
    """An estimate in percent. A `doubted` one rests on an audit that is not trusted."""

    estimate: Estimate
    doubted: bool = False
    signed: bool = False

    @property
    def texts(self) -> list[str]:
        """The value, and the two ends of its interval."""
        values = self.estimate.value, self.estimate.low, self.estimate.high
        return [format(round(100 * value, 1) + 0.0, "+.1f" if self.signed else ".1f") for value in values]


@dataclass(frozen=True)
class PaperTable:
    """Under each block's title, each model has a cell for the clean images and one for each threat."""

    columns: list[str]
    blocks: dict[str, dict[str, list[Cell | None]]]
    note: str

    @property
    def doubt(self) -> str:
        """What a dagger means; nothing if no cell has one."""
        cells = (cell for block in self.blocks.values() for row in block.values() for cell in row)
        return DOUBTED if any(cell and cell.doubted for cell in cells) else ""


def paper_table(compared: Compared) -> PaperTable:
    results = compared.results

    def block(cell: Callable[[str, bool], Cell | None], models: Iterable[str]) -> dict[str, list[Cell | None]]:
        """`cell` takes a result's name, and whether the clean images are meant."""
        rows = {}
        for model in models:
            names = compared.grid[model]
            clean = next(filter(None, (cell(name, True) for name in names.values())), None)
            rows[model] = [clean, *(cell(names[each], False) if each in names else None for each in compared.threats)]
        return {model: row for model, row in rows.items() if any(row)}

    def of(figure: Callable[[Figures, bool], Estimate | None]) -> Callable[[str, bool], Cell | None]:
        def cell(name: str, clean: bool) -> Cell | None:
            estimate = figure(results[name], clean)
            return Cell(estimate, not (clean or results[name].trusted)) if estimate else None

        return cell

    def difference(name: str, clean: bool) -> Cell | None:
        if (found := compared.from_reference(name)) is None:
            return None
        trusted = results[found.first].trusted and results[found.second].trusted
        return Cell(found.clean if clean else found.robust, not (clean or trusted), signed=True)

    random = [model for model, names in compared.grid.items() if any(results[name].random for name in names.values())]
    blocks = {
        "One call": block(of(lambda result, clean: result.clean if clean else result.robust), compared.grid),
        "Majority vote": block(of(lambda result, clean: result.vote["clean" if clean else "robust"]), random),
        f"{RETRIES} retries": block(of(with_retries), random),
        f"Paired difference from {compared.reference}": block(difference, compared.grid),
    }
    note = f"Accuracy in percent on {next(iter(results.values())).settings['images']:,} images, with 95% intervals."
    return PaperTable(["Clean", *compared.threats], {title: rows for title, rows in blocks.items() if rows}, note)
