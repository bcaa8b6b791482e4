"""The whole of Squall in a minute or two: train three models on scikit-learn's digits, audit them, and compare."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from squall.core.threats import Linf
from squall.data import digits
from squall.evaluation.analyses.comparison import WRITES, Comparison, compare
from squall.evaluation.audit import audit
from squall.reports.comparison import write_comparison
from squall.results.settings import Provenance
from squall.runtime import files
from squall.training.loop import train

EPS = 0.15
SHARED = {"net": "resnet8", "eps": EPS, "steps": 3, "batch_size": 64, "shift": 0, "flip": False, "validation": 0.08}
MODELS = {"plain": "clean-resnet20-short", "adversarial": "pgd-resnet20-short", "cni": "cni-w-resnet20-short"}


def run_demo(out: Path, progress: Callable[[int, int], None], epochs: int = 12) -> Comparison:
    """Write each model to `out/NAME/model`, its audit to `out/NAME/audit`, and the comparison to `out`."""
    with files.reserved(out, {"demo": epochs}, (*WRITES, *MODELS)):
        settings: dict[str, Any] = SHARED | {"epochs": epochs}
        results = {}
        for number, (name, recipe) in enumerate(MODELS.items()):

            def show(state: Any, before: int = number) -> None:
                progress(before * state.steps + state.step, len(MODELS) * state.steps)

            model = train(None, digits("train"), recipe, out=out / name / "model", progress=show, **settings)
            about: Provenance = {"model": name, "data": "scikit-learn's digits", "command": "squall demo"}
            results[name] = audit(
                model,
                *digits("test"),
                threat=Linf(EPS),
                out=out / name / "audit",
                about=about,
                progress=lambda *_: None,
            )
        comparison = compare(results)
        write_comparison(comparison, out)
    return comparison
