"""What a second command into a run's folder must match."""

from pathlib import Path
from typing import Any

from squall.runtime import files
from squall.runtime.identity import digest
from squall.training.job import Job
from squall.training.recipe import Recipe
from squall.training.state import read_history
from squall.training.trainer import Trainer, collapse


def run_settings(path: Path, job: Job, trainer: Trainer, limit: int | None) -> dict[str, Any]:
    stored = files.read_json(path / files.SETTINGS) if (path / files.SETTINGS).exists() else None
    layout = [(name, tuple(value.shape)) for name, value in job.model.state_dict().items()]
    settings = trainer.recipe.model_dump() | {"seed": trainer.seed, "limit": limit, "network": digest(repr(layout))}
    if stored is not None:  # an earlier release had fewer settings, and ran as their defaults do
        changed = trainer.recipe.model_dump(exclude_defaults=True)
        settings = {k: v for k, v in settings.items() if k in stored or k in changed or k not in Recipe.model_fields}
    if stored is not None and "parts" not in stored:  # a folder of release 0.1.0, which kept less
        return settings | {"data": job.dataset.fingerprint()}

    start, history = job.start, read_history(path)
    parts = {
        "data": trainer.data.images,
        "the labelling": trainer.data.labels,
        "classes": digest(repr(job.notes["classes"])),
        "network": start and start.parts,
        "the set of starting weights": start and start.weights,
    }
    # A script that is run again after a kill builds its network with other random weights. That run may go on.
    unfinished = len(history) < trainer.recipe.epochs and not collapse(history, trainer.recipe.guard)
    if history and unfinished and start and start.untrained and stored and stored["untrained"]:
        parts["the set of starting weights"] = None
    return settings | {"net": job.net, "untrained": bool(start and start.untrained), "parts": parts}
