"""Can a recipe beat plain adversarial training by 3 points, at equal training time and no lower clean accuracy?

python benchmarks/ideas.py CIFAR10 --store runs/squall-store

Every idea goes on from the robust start of `squall reproduce cni-placement`, seed 0, and that experiment's adversarial
training is the baseline. The ideas get a quarter of its time, and are audited on training images that no model has
learned from. One is chosen there, trained for the whole time, and alone meets the test set. The same command resumes.
"""

import argparse
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from findings import RETRIES, keep_model, small_lab
from harness import publish

import squall
from squall.data import ImageSet
from squall.evaluation.analyses.comparison import gap
from squall.experiments import cni
from squall.runtime import files
from squall.training.loader import split
from squall.training.recipe import Recipe
from squall.training.state import read_history

BASELINE = "Adversarial training"
NOISE = {"noise": "weights", "rank": 0}
IDEAS: dict[str, dict[str, Any]] = {
    BASELINE: {},
    "Noise, attacked over 2 draws": NOISE | {"steps": 3, "draws": 2},
    "Noise and a mild barrage": NOISE | {"steps": 3, "barrage": 1, "exclude": ("contrast", "denoise", "fft", "grey")},
    "Noise and TRADES": NOISE | {"objective": "trades", "beta": 3, "steps": 3},
    "Noise, 2-step attack": NOISE | {"steps": 2},
    "Noise, 2-step attack, vote of 3": NOISE | {"steps": 2, "members": 3},
    "No noise, 2-step attack": {"steps": 2},
}
TRIAL_SHARE, TRIAL_IMAGES, TEST_IMAGES = 0.25, 256, 512
WARM_STEPS, TIMED_STEPS = 2, 6
THREAT = squall.Linf(8 / 255)


def choose(trials: dict[str, squall.Result]) -> str:
    """The idea with most accuracy under attack, less whatever clean accuracy it has lost."""
    clean, ideas = trials[BASELINE].clean.value, (idea for idea in trials if idea != BASELINE)
    return max(ideas, key=lambda idea: trials[idea].robust.value - max(clean - trials[idea].clean.value, 0))


class Study:
    def __init__(self, data: str, store: Path) -> None:
        self.runner = small_lab(data, store)
        self.baseline = cni.main_run(self.runner.scale, BASELINE)
        splits = self.runner.splits(self.baseline)
        learned, held = split(len(splits.train), self.baseline.start.recipe.validation, None, seed=0)
        self.training, self.held_out = splits.train.subset(learned), splits.train.subset(held).sample(TRIAL_IMAGES)
        self.test = splits.test.sample(TEST_IMAGES)

    def recipe(self, idea: str, **changes: Any) -> Recipe:
        own = {key: value for key, value in IDEAS[idea].items() if key != "members"}
        start = {"net": self.runner.words(self.baseline.start), "validation": 0}
        return Recipe(**dict(self.baseline.recipe) | start | own | changes)

    def price(self, idea: str) -> float:
        """Processor seconds for one training image. It is kept, so that a run's length stays as it was."""
        recipe, ticks = self.recipe(idea, epochs=1), {}
        with self.runner.folder("ideas", "price", recipe) as folder:
            if not (folder / "price.json").exists():
                squall.train(
                    None, self.training, recipe, limit=(WARM_STEPS + TIMED_STEPS) * recipe.batch_size, device="cpu",
                    progress=lambda state: ticks.setdefault(state.step, time.process_time()),
                )  # fmt: skip
                seconds = ticks[WARM_STEPS + TIMED_STEPS] - ticks[WARM_STEPS]
                files.write_json(folder / "price.json", {"seconds": seconds / TIMED_STEPS / recipe.batch_size})
        return files.read_json(folder / "price.json")["seconds"]

    def trained(self, idea: str, share: float) -> Path:
        """The run of `idea` that takes this share of the baseline's time."""
        if idea == BASELINE and share == 1:
            return Path(self.runner.words(self.baseline))
        images = share * self.baseline.recipe.epochs * len(self.training) * self.price(BASELINE) / self.price(idea)
        recipe = self.recipe(idea, epochs=math.ceil(images / len(self.training)))
        with self.runner.folder("ideas", "model", recipe, share) as folder:
            if len(read_history(folder)) < recipe.epochs:
                squall.train(None, self.training, recipe, limit=int(images / recipe.epochs), out=folder, device="cpu")
        return folder

    def audited(self, idea: str, share: float, images: ImageSet, effort: str) -> squall.Result:
        run, members = self.trained(idea, share), IDEAS[idea].get("members")
        model = squall.Ensemble(squall.load(run), members).eval() if members else squall.load(run)
        with self.runner.folder("ideas", "audit", run.name, members, images.fingerprint(), effort) as folder:
            return squall.audit(model, images, threat=THREAT, effort=effort, out=folder, about={"model": idea})

    def trial(self, idea: str) -> squall.Result:
        return self.audited(idea, TRIAL_SHARE, self.held_out, "standard")

    def final(self, idea: str) -> squall.Result:
        return self.audited(idea, 1, self.test, "thorough")

    def rows(self, stage: str, share: float, results: dict[str, squall.Result]) -> Iterator[dict[str, Any]]:
        for idea, result in results.items():
            config = files.read_json((run := self.trained(idea, share)) / files.CONFIG)
            row = {"stage": stage, "idea": idea, "images": result.settings["images"], "trusted": result.trusted}
            row |= {"images seen": config["recipe"]["epochs"] * config["images"]["training"]}
            row |= {"seconds": sum(epoch["seconds"] for epoch in read_history(run))}
            row |= result.clean.columns("clean") | result.robust.columns("audit")
            row |= result.with_retries(RETRIES).columns("retries")
            if idea != BASELINE:
                row |= gap(result, results[BASELINE], "clean").columns("clean_gain")
                row |= gap(result, results[BASELINE], "attacked").columns("audit_gain")
            yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar")
    parser.add_argument("--store", type=Path, required=True)
    given = parser.parse_args()
    study = Study(given.cifar, given.store)
    trials = {idea: study.trial(idea) for idea in IDEAS}
    chosen = choose(trials)
    finals = study.rows("test", 1, {idea: study.final(idea) for idea in (BASELINE, chosen)})
    publish("ideas", [*study.rows("held out", TRIAL_SHARE, trials), *finals])
    keep_model(study.trained(chosen, 1), "chosen-resnet20")
