"""Which recipe gains most over `pgd-resnet20` in one hour of two CPU cores?

    python benchmarks/recipes.py CIFAR10 minutes|train|choose|test [FINALIST ...]

`minutes` times each recipe's steps on this CPU, which shows that its epochs fit the hour. `train` trains the finalists,
on any device, and keeps them in weights/finalists. `choose` audits them on the 2,000 training images that they hold
out. The rule, fixed beforehand: the winner has most accuracy under the audit, less whatever clean accuracy it has lost.
Once all have run, it is trained with noise too, and the rule is applied again. `test` takes the winner of all and the
baseline to 2,000 test images, under `thorough`.
"""

import argparse
import statistics
import time
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from harness import publish
from kept import WEIGHTS, copy_model
from torch import nn

import squall
from squall.data import ImageSet, open_data
from squall.evaluation.analyses.comparison import gap
from squall.experiments.tables import RETRIES
from squall.runtime import files
from squall.runtime.processes import pick_device
from squall.training.loader import split
from squall.training.recipe import Recipe, read_recipe
from squall.training.state import read_history

BASELINE = "pgd-resnet20"
SHARED = {"validation_steps": 0, "select": "last"}
# What the literature on fast adversarial training agrees on. The baseline's short schedule is one cycle already.
KNOWN = {"weight_decay": 5e-4, "average": 0.02}
ONE_STEP, TWO_STEPS = KNOWN | {"objective": "nfgsm", "steps": 1}, KNOWN | {"steps": 2}
# Each has the epochs that fit an hour on two cores with AVX2.
FINALISTS: dict[str, dict[str, Any]] = {
    BASELINE: {"epochs": 11},
    "nfgsm-resnet20": ONE_STEP | {"epochs": 30},
    "two-step-resnet20": TWO_STEPS | {"epochs": 23},
    "two-step-resnet20-silu": TWO_STEPS | {"net": "resnet20-silu", "epochs": 19},
    "two-step-resnet8-w32": TWO_STEPS | {"net": "resnet8", "width": 32, "epochs": 20},
    "nfgsm-resnet14-w32": ONE_STEP | {"net": "resnet14", "width": 32, "epochs": 13},
    "two-step-resnet14-w32-silu": TWO_STEPS | {"net": "resnet14-silu", "width": 32, "epochs": 9},
}
WITH_NOISE = "-noise"
FOLDER, IMAGES, THREAT = Path("runs", "recipes"), 2000, squall.Linf(8 / 255)
WARM_STEPS, TIMED_STEPS = 3, 11
Row = dict[str, Any]


def recipe(name: str) -> Recipe:
    noise = {"noise": "weights", "rank": 0} if name.endswith(WITH_NOISE) else {}
    return read_recipe("pgd-resnet20-short", **SHARED, **FINALISTS[name.removesuffix(WITH_NOISE)], **noise)


def minutes(data: ImageSet, name: str) -> Row:
    """The whole run's time on this CPU, from the median of its first steps."""
    ticks, own = {}, recipe(name)

    def clock(state: Any) -> None:
        ticks.setdefault(state.step, time.perf_counter())
        if state.step == WARM_STEPS + TIMED_STEPS:
            raise StopIteration(state.steps)

    try:
        squall.train(None, data, own, device="cpu", progress=clock)
    except StopIteration as stop:
        steps = stop.value
    step = statistics.median(end - start for start, end in pairwise(list(ticks.values())[WARM_STEPS:]))
    return {"recipe": name, "epochs": own.epochs, "step s": step, "minutes": step * steps / 60}


def is_finished(run: Path, wanted: Recipe) -> bool:
    if len(read_history(run)) != wanted.epochs:
        return False
    return files.read_json(run / files.CONFIG)["recipe"] == wanted.model_dump(mode="json")


def trained(cifar: str, name: str) -> nn.Module:
    if not is_finished(kept := WEIGHTS / "finalists" / name, recipe(name)):
        squall.train(None, cifar, recipe(name), out=FOLDER / name / "model")
        copy_model(FOLDER / name / "model", kept)
    return squall.load(kept).to(pick_device(None))


@cache
def trial(cifar: str, name: str) -> squall.Result:
    data = open_data(cifar, "train")
    held_out = data.subset(split(len(data), recipe(name).validation, None, seed=0)[1]).sample(IMAGES)
    return squall.audit(trained(cifar, name), held_out, threat=THREAT, out=FOLDER / name / "held-out")


def final(cifar: str, name: str) -> squall.Result:
    images = open_data(cifar, "test").sample(IMAGES)
    return squall.audit(trained(cifar, name), images, threat=THREAT, effort="thorough", out=FOLDER / name / "test")


def best(trials: dict[str, squall.Result]) -> str:
    clean = trials[BASELINE].clean.value
    return max(trials, key=lambda name: trials[name].robust.value - max(clean - trials[name].clean.value, 0))


def trials_of(cifar: str, names: Iterable[str] = FINALISTS) -> dict[str, squall.Result]:
    trials = {name: trial(cifar, name) for name in (BASELINE, *names)}
    if len(trials) < len(FINALISTS):
        return trials
    return trials | {(noisy := best(trials) + WITH_NOISE): trial(cifar, noisy)}


def rows(results: dict[str, squall.Result]) -> list[Row]:
    return [
        {"recipe": name, "epochs": recipe(name).epochs, "images": result.settings["images"], "trusted": result.trusted}
        | result.clean.columns("clean")
        | gap(result, results[BASELINE], "clean").columns("clean_gain")
        | result.robust.columns("audit")
        | gap(result, results[BASELINE], "attacked").columns("audit_gain")
        | result.with_retries(RETRIES).columns("retries")
        for name, result in results.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar")
    parser.add_argument("stage", choices=("minutes", "train", "choose", "test"))
    parser.add_argument("finalists", nargs="*", choices=FINALISTS, help="by default, all")
    given = parser.parse_args()
    cifar, names = given.cifar, given.finalists or FINALISTS
    match given.stage:
        case "minutes":
            publish("recipes-minutes", [minutes(open_data(cifar, "train"), name) for name in names])
        case "train":
            for name in names:
                trained(cifar, name)
        case "choose":
            publish("recipes-choose", rows(trials_of(cifar, names)))
        case "test":
            publish("recipes-test", rows({name: final(cifar, name) for name in (BASELINE, best(trials_of(cifar)))}))
