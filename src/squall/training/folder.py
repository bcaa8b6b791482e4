"""A run's folder. The state is written first and the other files follow from it, so a kill may come at any moment."""

import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from squall.core.errors import InputError
from squall.core.version import VERSION
from squall.models import checkpoints
from squall.runtime import files
from squall.runtime.fast import Plan
from squall.training.identity import run_settings
from squall.training.job import Job
from squall.training.state import METRICS, STATE, read_history
from squall.training.trainer import Trainer

CURVES = "curves.html"


def stored_plan(path: Path, device: torch.device) -> Plan | None:
    """How the run in `path` has executed so far, if there is one and that was on this kind of device."""
    if not ((path / STATE).exists() and (path / files.CONFIG).exists()):
        return None
    config = files.read_json(path / files.CONFIG)
    return Plan(**config["plan"]) if config["device"] == device.type else None


class Folder:
    """Holds `path` for the trainer's run, and restores what it has finished. Only the main process writes."""

    def __init__(self, path: Path, job: Job, trainer: Trainer, limit: int | None, stack: ExitStack) -> None:
        self.path, self.job, self.trainer = path, job, trainer
        self.group, self.state = trainer.group, trainer.state
        if self.group.is_main:
            stack.enter_context(files.reserved(path, run_settings(path, job, trainer, limit)))
        self.group.wait()
        if (path / STATE).exists():
            self.state.read(path / STATE)
            self.publish()
        elif (path / files.WEIGHTS).exists():
            self.state.history, self.state.chosen = read_history(path), files.read_tensors(path / files.WEIGHTS)
            if not trainer.is_finished():
                raise InputError(
                    f"{path} holds a model from part of this run, and the {STATE} that resuming needs is gone; "
                    "restore that file, or choose another folder"
                )
        done = len(self.state.history)
        if self.group.sum(torch.tensor(done, device=self.group.device)) != done * self.group.size:
            raise InputError(f"the processes see different runs in {path}; use a folder that all machines share")

    def commit(self) -> None:
        if self.group.is_main:
            self.state.write(self.path / STATE)
        self.publish()

    def publish(self) -> None:
        if self.group.is_main:
            files.write_tensors(self.path / checkpoints.TRAINED_ON, {"digests": self.trainer.data.trained_on})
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
            "recipe": trainer.recipe.model_dump() | {"net": self.job.net},
            "seed": trainer.seed,
            "images": {"training": len(trainer.training), "validation": len(trainer.validation)},
            "plan": asdict(trainer.learner.plan),
            "device": self.group.device.type,
            "processes": self.group.size,
            "versions": {"squall": VERSION, "torch": torch.__version__},
        }
