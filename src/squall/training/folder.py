"""A run's folder. The state is written first and the other files follow from it, so a kill may come at any moment."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from squall.core.version import VERSION
from squall.models import checkpoints
from squall.runtime import files
from squall.runtime.fast import Plan
from squall.training.job import Job
from squall.training.trainer import Trainer

STATE = "state.safetensors"
METRICS = "metrics.jsonl"
CURVES = "curves.html"


def stored_plan(path: Path, device: torch.device) -> Plan | None:
    """How the run in `path` has executed so far, if there is one and that was on this kind of device."""
    if not ((path / STATE).exists() and (path / files.CONFIG).exists()):
        return None
    config = files.read_json(path / files.CONFIG)
    return Plan(**config["plan"]) if config["device"] == device.type else None


def read_history(path: Path) -> list[dict[str, Any]]:
    """The metrics of each epoch that the run in `path` has finished. They are written after its checkpoint."""
    return list(map(json.loads, (path / METRICS).read_bytes().splitlines())) if (path / METRICS).exists() else []


class Folder:
    """Claims `path` for the trainer's run, and restores what it has finished. Only the leading process writes."""

    def __init__(self, path: Path, job: Job, trainer: Trainer, limit: int | None) -> None:
        self.path, self.job, self.trainer = path, job, trainer
        self.group, self.state = trainer.group, trainer.state
        # Weights are left out: a script that is run again builds its network with other random ones.
        layout = [(name, tuple(value.shape)) for name, value in job.model.state_dict().items()]
        network = hashlib.sha256(repr(layout).encode()).hexdigest()[:16]
        if self.group.is_main:
            run = {"seed": trainer.seed, "limit": limit, "data": job.dataset.fingerprint(), "network": network}
            files.reserve(path, trainer.recipe.model_dump() | run)
        self.group.wait()
        if (path / STATE).exists():
            self.state.read(path / STATE)
            self.publish()
        done = len(self.state.history)
        if self.group.sum(torch.tensor(done, device=self.group.device)) != done * self.group.size:
            raise ValueError(f"the processes see different runs in {path}; use a folder that all machines share")

    def commit(self) -> None:
        if self.group.is_main:
            self.state.write(self.path / STATE)
        self.publish()

    def publish(self) -> None:
        if self.group.is_main:
            checkpoints.save(self.path, self.state.chosen, self.job.architecture, self.notes())
            files.write_text(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in self.state.history))

    def draw(self, stopped: str = "") -> None:
        if self.group.is_main and self.state.history:
            from squall.reports.curves import write_curves  # Matplotlib is slow to import

            write_curves(self.path / CURVES, self.state.history, self.notes(), stopped)

    def notes(self) -> dict[str, Any]:
        trainer = self.trainer
        return self.job.notes | {
            "epoch": max(row["epoch"] for row in self.state.history if row["chosen"]),
            "recipe": trainer.recipe.model_dump(),
            "seed": trainer.seed,
            "images": {"training": len(trainer.training), "validation": len(trainer.validation)},
            "plan": asdict(trainer.learner.plan),
            "device": self.group.device.type,
            "processes": self.group.size,
            "versions": {"squall": VERSION, "torch": torch.__version__},
        }
