"""Audits that differ in one setting."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torch import nn

from squall.attacks import FGSM, Attack
from squall.core.errors import InputError
from squall.core.threats import Threat, check_threat
from squall.core.validation import at_least, one_of
from squall.defenses.barrage import Barrage
from squall.defenses.ensemble import Ensemble
from squall.evaluation.audit import audit
from squall.evaluation.result import Result
from squall.reports.tables import arrow_table, sweep_rows
from squall.runtime import files
from squall.runtime.calling import in_front

if TYPE_CHECKING:
    import pyarrow
    from matplotlib.figure import Figure

SETTINGS = ("eps", "steps", "draws", "k", "members")


@dataclass(frozen=True)
class Sweep:
    """A result for each value of the setting `over`."""

    over: str
    results: dict[float, Result]

    def _repr_html_(self) -> str:
        from squall.reports.notebook import sweep_html  # Matplotlib is slow to import

        return sweep_html(self.over, self.results)

    def to_arrow(self) -> "pyarrow.Table":
        """The rows of table.csv."""
        return arrow_table(sweep_rows(self.over, self.results))

    def figure(self) -> "Figure":
        """The plot of plot.png."""
        from squall.reports.sweeps import sweep_figure

        return sweep_figure(self.over, self.results)

    def save(self, folder: str | Path) -> None:
        """Write table.csv, plot.png, and each audit in a folder of its own."""
        from squall.reports.sweeps import write_sweep

        folder = Path(folder).expanduser()
        parts = {f"{self.over} {value:g}": result.settings for value, result in self.results.items()}
        with reserved(folder, self.over, list(self.results), parts):
            for value, result in self.results.items():
                if result.folder != (place := audit_folder(folder, self.over, value)).absolute():
                    result.save(place)
            write_sweep(self.over, self.results, folder)

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """The sweep that `save` wrote, or that ran with this folder as `out`."""
        folder = Path(folder).expanduser()
        found = audits_of_sweep(folder)
        if len({over for over, _ in found}) != 1 or not (folder / "table.csv").exists():
            raise InputError(f"{folder} does not hold one finished sweep; run the same sweep again to finish it")
        over = next(iter(found))[0]
        results = {value: Result.load(place) for (_, value), place in sorted(found.items())}
        # A folder's name holds a rounded radius.
        return cls(over, {float(r.threat.eps) if over == "eps" else int(value): r for value, r in results.items()})


def audit_folder(folder: Path, over: str, value: float) -> Path:
    return folder / f"{over}-{value:.6g}"


def audits_of_sweep(folder: Path) -> dict[tuple[str, float], Path]:
    """The folders that `audit_folder` has named, by setting and value."""
    matches = (
        re.fullmatch(rf"({'|'.join(SETTINGS)})-(\d+(\.\d+)?(e[+-]\d+)?)", place.name) for place in folder.glob("*")
    )
    return {(match[1], float(match[2])): folder / match[0] for match in matches if match}


def reserved(
    folder: Path, over: str, values: Sequence[float], parts: Mapping[str, Any]
) -> AbstractContextManager[None]:
    return files.reserved(
        folder, {"sweep": over, "values": sorted(map(float, values)), "parts": parts}, ("table.csv", "plot.png")
    )


def sweep(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    over: str,
    values: Sequence[float],
    threat: Threat,
    attack: Attack | None = None,
    out: str | Path | None = None,
    **options: Any,
) -> Sweep:
    """Audit once for each of the `values` of one setting. `options` go to `audit`.

    Args:
        over: "eps", the threat's radius; "steps" or "draws" of `attack`; "k" of the model's barrage; or "members" of
            its ensemble. A model without a barrage or an ensemble gets one.
        out: A folder for the table, the plot and each audit. The same call into it again resumes.
    """
    one_of(SETTINGS, over=over)
    check_threat(threat)
    if not len(values):
        raise InputError(f"values is empty; list the values of {over} to try")
    if over in ("steps", "draws") and (attack is None or (over == "steps" and isinstance(attack, FGSM))):
        raise InputError(f"a sweep over {over} needs an attack that has them to vary, such as PGD")
    for value in values if over != "eps" else ():
        at_least(0 if over == "k" else 1, **{over: value})
    threats = {value: replace(threat, eps=value) if over == "eps" else threat for value in values}
    folder = None if out is None else Path(out).expanduser()
    writes = folder is not None and getattr(options.get("group"), "is_main", True)

    # Until the audits are done, their own folders say whose they are.
    with reserved(folder, over, list(threats), {}) if folder and writes else nullcontext():
        results = {}
        for value in sorted(threats):
            change: dict[str, Any] = {over: value} if over in ("steps", "draws") else {}
            with varied(model, over, value) as defended:
                results[value] = audit(
                    defended, images, labels, threat=threats[value], attack=replace(attack, **change) if attack else (),
                    out=folder and audit_folder(folder, over, value), **options,
                )  # fmt: skip
        found = Sweep(over, results)
        if folder and writes:
            found.save(folder)
    return found


@contextmanager
def varied(model: nn.Module, over: str, value: Any) -> Iterator[nn.Module]:
    """`model` with its defence set to this depth or width, for the length of the block."""
    kind = {"k": Barrage, "members": Ensemble}.get(over)
    parts = [module for module in model.modules() if kind and isinstance(module, kind)]
    if kind and not parts:
        model = in_front(Barrage(value), model) if over == "k" else Ensemble(model, value)
    before = [getattr(part, over) for part in parts]
    try:
        for part in parts:
            setattr(part, over, value)
        yield model
    finally:
        for part, old in zip(parts, before, strict=True):
            setattr(part, over, old)
