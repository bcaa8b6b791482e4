"""The lines of table.csv."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from squall.core.stats import Estimate, student
from squall.evaluation.analyses.gradients import GradientStatistics
from squall.evaluation.result import Result
from squall.experiments.parts import Row, Scale, Training
from squall.runtime import files

Line = dict[str, Any]
RETRIES = 10


def settings(row: Row) -> Line:
    """What the row measures, less whatever does not apply to it."""
    setup = row.setup
    line = {"model": row.label, "attack": row.attack_name, "steps": row.attack.steps, "draws": row.attack.draws}
    line |= {"radius": setup.radius, "targeted": setup.targeted}
    if isinstance(setup.model, Training) and setup.model.recipe.noise != "none":
        line["rank"] = setup.model.recipe.rank
    return line if setup.k is None else line | {"k": setup.k, "members": setup.members}


def training(row: Row, words: str, scale: Scale) -> Line:
    """How the row's model, which `words` open, was trained."""
    if not isinstance(run := row.setup.model, Training):
        return {"run": scale.pick("smoke", "token", "full"), "recipe": words}
    config = files.read_json(Path(words) / files.CONFIG)
    lengths = {"epochs": run.recipe.epochs, "training_images": config["images"]["training"]}
    if isinstance(run.start, Training):
        lengths |= {"start_recipe": run.start.name, "start_epochs": run.start.recipe.epochs}
    return {"run": run.length, "recipe": run.name, **lengths, "training_seed": config["seed"]}


def accuracies(paper: Result, audit: Result) -> Line:
    estimates = {"clean": audit.clean, "clean_top5": audit.top5.get("clean"), "retries": audit.with_retries(RETRIES)}
    for name, result in (("paper", paper), ("audit", audit)):
        estimates |= {name: result.robust, f"{name}_top5": result.top5.get("robust"), f"{name}_success": result.success}
    line = {
        key: value for name, estimate in estimates.items() if estimate for key, value in estimate.columns(name).items()
    }
    counts = {"images": audit.settings["images"], "paper_images": paper.settings["images"]}
    return line | {"trusted": audit.trusted, **counts, "hardware": audit.about["hardware"]}


def statistics(found: GradientStatistics, of: str) -> Line:
    values = found.norms if of == "norm" else found.cosines
    return found.summary()[of] | mean_over_images(values).columns("mean") | {"images": len(values)}


def mean_over_images(values: Tensor) -> Estimate:
    """The steps of one image are not independent, so each image counts once."""
    found = student(values.double().mean(1).numpy())
    return replace(found, low=max(found.low, 0))


def estimate_in(line: Line, name: str) -> Estimate:
    return Estimate(line[name], line[f"{name}_low"], line[f"{name}_high"])
