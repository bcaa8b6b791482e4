"""Defend image classifiers with randomness, and measure how robust a randomized classifier really is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from squall.core.errors import InputError
from squall.core.version import VERSION

if TYPE_CHECKING:
    from squall import attacks, data, losses, transforms
    from squall.core.threats import L2, Linf, Threat
    from squall.defenses.barrage import Barrage
    from squall.defenses.ensemble import Ensemble
    from squall.defenses.noise import inject_noise
    from squall.defenses.smoothing import Smoothing
    from squall.evaluation.analyses.comparison import compare
    from squall.evaluation.analyses.gradients import gradient_statistics
    from squall.evaluation.analyses.sweeps import Sweep, sweep
    from squall.evaluation.audit import audit
    from squall.evaluation.result import Result
    from squall.evaluation.scoring import score
    from squall.models.checkpoints import load
    from squall.models.exporting import export
    from squall.runtime.seeding import seeded
    from squall.training.loop import train

__version__ = VERSION
__all__ = [
    "L2",
    "Barrage",
    "Ensemble",
    "InputError",
    "Linf",
    "Result",
    "Smoothing",
    "Sweep",
    "Threat",
    "attacks",
    "audit",
    "compare",
    "data",
    "export",
    "gradient_statistics",
    "inject_noise",
    "load",
    "losses",
    "score",
    "seeded",
    "sweep",
    "train",
    "transforms",
]

# Names resolve on first use, so that `squall --help` does not wait for PyTorch to import.
_MODULES = {
    "Barrage": "defenses.barrage",
    "Ensemble": "defenses.ensemble",
    "L2": "core.threats",
    "Linf": "core.threats",
    "Result": "evaluation.result",
    "Smoothing": "defenses.smoothing",
    "Sweep": "evaluation.analyses.sweeps",
    "Threat": "core.threats",
    "audit": "evaluation.audit",
    "compare": "evaluation.analyses.comparison",
    "export": "models.exporting",
    "gradient_statistics": "evaluation.analyses.gradients",
    "inject_noise": "defenses.noise",
    "load": "models.checkpoints",
    "score": "evaluation.scoring",
    "seeded": "runtime.seeding",
    "sweep": "evaluation.analyses.sweeps",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"squall.{_MODULES[name]}"), name)
    if name in __all__:
        return import_module(f"squall.{name}")
    raise AttributeError(f"module 'squall' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
