"""Audits that differ in one setting."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from squall.attacks import FGSM, Attack
from squall.core.errors import InputError
from squall.core.threats import Threat, check_threat
from squall.core.validation import at_least, one_of
from squall.defenses.barrage import Barrage
from squall.defenses.ensemble import Ensemble
from squall.evaluation.audit import audit
from squall.evaluation.result import Result
from squall.runtime import files
from squall.runtime.calling import in_front

SETTINGS = ("eps", "steps", "draws", "k", "members")


@dataclass(frozen=True)
class Sweep:
    """A result for each value of the setting `over`."""

    over: str
    results: dict[float, Result]

    def save(self, folder: str | Path) -> None:
        """Write table.csv and plot.png."""
        from squall.reports.sweeps import write_sweep  # Matplotlib is slow to import

        folder = Path(folder).expanduser()
        parts = {f"{self.over} {value:g}": result.settings for value, result in self.results.items()}
        with reserved(folder, self.over, list(self.results), parts):
            write_sweep(self.over, self.results, folder)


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
                    out=folder and folder / f"{over}-{value:.6g}", **options,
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
