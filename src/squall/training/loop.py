"""The training run: epochs, the choice of checkpoint, and the reasons to stop."""

import math
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from squall.core.errors import InputError
from squall.core.validation import at_least
from squall.models.attributes import attach
from squall.runtime.processes import process_group
from squall.runtime.progress import is_watched
from squall.runtime.seeding import seeded
from squall.training.display import Progress, display
from squall.training.folder import Folder, stored_plan
from squall.training.job import prepare
from squall.training.recipe import Recipe, read_recipe
from squall.training.trainer import Trainer, collapse

# Among fewer held-out images than this, the best epoch is mostly the luckiest.
ENOUGH_TO_CHOOSE = 100
CURVES_SECONDS = 60


class Diverged(InputError):
    """The loss or the weights blew up. The run's folder keeps the last good checkpoint."""


def train(
    model: nn.Module | None,
    data: Any,
    recipe: str | Path | Recipe | Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    seed: int = 0,
    limit: int | None = None,
    device: str | torch.device | None = None,
    progress: Callable[[Progress], None] | None = None,
    **settings: Any,
) -> nn.Module:
    """Train a copy of `model` with the recipe's defences, and return its best epoch in eval mode.

    Every draw follows from `seed`, and the caller's generators are left as they were.

    Args:
        model: A classifier from `(N, C, H, W)` images in [0, 1] to logits; or None for the recipe's network.
        data: `(images, labels)`, a Dataset or DataLoader, or a path in any form that `open_data` reads.
        recipe: A built-in name, a TOML file or a dict. `settings`, such as `epochs=5`, override it.
        out: The folder for the checkpoint, the metrics and the curves. The same call into it again resumes the run.
        limit: Train on this many images, and shrink the held-out split in proportion.
        device: By default a GPU if there is one. The result is on the device of `model`, or else on the CPU.
        progress: Called after each step and each epoch, on the first process only. By default a terminal or a
            notebook shows a bar and a line an epoch.
    """
    recipe = read_recipe(recipe, **settings)
    at_least(0, seed=seed)
    if limit is not None:
        at_least(2, limit=limit)
    # `inference_mode(False)` also switches gradients back on.
    with process_group(device) as group, torch.inference_mode(False), seeded(seed, "start"), ExitStack() as stack:
        job = prepare(model, data, recipe)
        path = None if out is None else Path(out).expanduser()
        trainer = Trainer(job, recipe, group, seed, limit, stored_plan(path, group.device) if path else None)
        folder = Folder(path, job, trainer, limit, stack) if path else None
        progress = progress or stack.enter_context(display(recipe.epochs, group.is_main and is_watched()))
        run(trainer, folder, progress if group.is_main else lambda _: None)
        group.wait()
    job.model.load_state_dict(trainer.state.chosen)
    attach(job.model, job.notes["classes"], job.resize, trainer.data.trained_on)
    return job.model.to("cpu" if model is None else next(model.parameters(), torch.empty(0)).device).eval()


def run(trainer: Trainer, folder: Folder | None, report: Callable[[Progress], None]) -> None:
    """Train the epochs that remain."""
    recipe, history = trainer.recipe, trainer.state.history

    def on_step(step: int) -> None:
        report(Progress(len(history) * trainer.steps + step, recipe.epochs * trainer.steps, history))

    on_step(0)
    drawn = time.monotonic()
    while not trainer.is_finished():
        epoch, start = len(history), time.monotonic()
        loss = trainer.fit(epoch, on_step)
        if loss == math.inf:
            kept = f" {folder.path} keeps the last good checkpoint." if folder and history else ""
            stopped = f"The loss diverged in epoch {epoch + 1}.{kept} Set lr below {recipe.lr:g}, or set clip"
            stopped += ", and train into another folder." if kept else "."
            if folder:
                folder.draw(stopped)
            raise Diverged(stopped)
        with trainer.average.applied():
            history.append({"epoch": epoch + 1, "loss": loss} | trainer.measure(epoch))
            history[-1] |= {"chosen": is_best(trainer), "seconds": round(time.monotonic() - start, 2)}
            if history[-1]["chosen"]:
                trainer.state.choose()
        if folder:
            folder.commit()
            if time.monotonic() - drawn > CURVES_SECONDS:
                folder.draw()
                drawn = time.monotonic()
        on_step(0)
    if stopped := collapse(history, recipe.guard):
        warnings.warn(stopped, stacklevel=3)
    if folder:
        folder.draw(stopped)


def is_best(trainer: Trainer) -> bool:
    """Whether the newest epoch is the one to keep. A tie goes to the later."""
    recipe, history = trainer.recipe, trainer.state.history
    if collapse(history, recipe.guard):
        return False
    if recipe.select == "last" or len(trainer.validation) < ENOUGH_TO_CHOOSE:
        return True
    return history[-1][recipe.select] >= max(row[recipe.select] for row in history)
