"""From the `small` experiments to what docs/findings.md quotes: their tables and plots, pooled figures, and models.

python benchmarks/findings.py CIFAR10 RUNS

RUNS holds a folder for each experiment, under its name, and their store.
"""

import argparse
import csv
import shutil
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import RESULTS, publish
from matplotlib.ticker import PercentFormatter
from PIL import Image

from squall import Result
from squall.core import stats
from squall.evaluation.analyses.comparison import gap
from squall.experiments import bart
from squall.experiments.cni import CONTROL, MAIN_ROWS, main_run
from squall.experiments.parts import Scale
from squall.experiments.runner import Runner
from squall.experiments.running import PLOT, STORE, TABLE
from squall.reports import plots
from squall.reports.audit import retry_axes
from squall.runtime import files

KEPT = RESULTS / "experiments"
IMAGES = Path(__file__).parents[1] / "docs" / "images"
WEIGHTS = Path(__file__).parent / "weights" / "small"
RETRIES = 10
MEASURES = {"clean": "Clean", "paper": "Paper's PGD-7", "audit": "Audit", "retries": f"Audit, {RETRIES} retries"}
Row = dict[str, Any]


def results(folder: Path) -> Iterator[tuple[dict[str, str], Result, Result]]:
    """Each line of an experiment's table, with its result under the paper's attack and under the audit."""
    with (folder / TABLE).open(encoding="utf-8-sig") as file:
        for line in csv.DictReader(file):
            yield line, Result.load(folder / line["paper_folder"]), Result.load(folder / line["audit_folder"])


def by_image(paper: Result, audit: Result) -> dict[str, np.ndarray]:
    hits, outcomes = audit.outcomes.hits, audit.outcomes
    one_call = {"clean": outcomes.clean, "paper": paper.outcomes.attacked, "audit": outcomes.attacked}
    chances = {name: hits(answers).mean(1) for name, answers in one_call.items()}
    return chances | {"retries": stats.survival(hits(outcomes.attacked), RETRIES)}


def over_seeds(values: np.ndarray) -> stats.Estimate:
    """The mean of `(images, seeds)`. Its interval covers both: a seed is a draw that all the images share."""
    images, seeds = values.shape
    return stats.student(values.mean(1), stats.shared_variance(values, images) / seeds, seeds)


def noise_rows(runs: Path) -> list[Row]:
    """The three main rows, and their differences, which are paired by image and by the seed's start."""
    seeds: dict[str, list[dict[str, np.ndarray]]] = {name: [] for name in (*MAIN_ROWS, CONTROL)}
    for line, paper, audit in results(runs / "cni-placement"):
        if line["run"] == "main":
            seeds[line["model"]].append(by_image(paper, audit))
    found = {(name, of): np.stack([run[of] for run in own], 1) for name, own in seeds.items() for of in MEASURES}
    for first, second in combinations(MAIN_ROWS, 2):
        found |= {(f"{second} less {first}", of): found[second, of] - found[first, of] for of in MEASURES}
    for name in MAIN_ROWS:  # the control has seed 0 alone
        found |= {(f"{name} less control", of): found[name, of][:, :1] - found[CONTROL, of] for of in MEASURES}
    return [
        {"what": name, "measure": of, **over_seeds(values).columns("mean"), "seeds": values.mean(0).round(4).tolist()}
        for (name, of), values in found.items()
    ]


def gradient_rows(runs: Path) -> list[Row]:
    lines = {(line["attack"], int(line["steps"])): found for line, *found in results(runs / "bart-steps")}
    rows = []
    for steps in sorted({steps for _, steps in lines}):
        (learned, audit), (exact, _) = lines["PGD, learned", steps], lines["PGD, exact", steps]
        row = {"steps": steps} | gap(learned, exact, "attacked").columns("gap")
        for name, result in {"learned": learned, "exact": exact, "audit": audit}.items():
            row |= result.robust.columns(name) | result.with_retries(RETRIES).columns(f"{name}_retries")
            row[f"{name}_seconds"] = result.about["seconds"]["audit"]
        rows.append(
            row | audit.clean.columns("clean") | audit.with_retries(RETRIES, clean=True).columns("clean_retries")
        )
    return rows


def draw_noise(rows: list[Row]) -> None:
    drawing, axes = plots.figure(ylabel="Accuracy", size=(6.4, 3.4))
    for shift, name in zip((-0.22, 0, 0.22), MAIN_ROWS, strict=True):
        own, places = [row for row in rows if row["what"] == name], np.arange(len(MEASURES)) + shift
        (means,) = axes.plot(places, [row["mean"] for row in own], "_", markersize=14, markeredgewidth=2, label=name)
        colour = means.get_color()
        axes.vlines(places, [row["mean_low"] for row in own], [row["mean_high"] for row in own], colour, linewidth=1)
        axes.plot(places + 0.085, [row["seeds"] for row in own], ".", color=colour, markersize=3)
    axes.set_xticks(range(len(MEASURES)), MEASURES.values())
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.set_ylim(bottom=0)
    plots.legend(axes)
    plots.save(drawing, IMAGES / "noise.png")


def draw_retries(runs: Path) -> None:
    placed = results(runs / "cni-placement")
    audits = {
        line["model"]: audit for line, _, audit in placed if (line["run"], line["training_seed"]) == ("main", "0")
    }
    del audits[CONTROL]
    audits["BaRT"] = next(results(runs / "bart-steps"))[2]
    drawing, axes = plots.figure("Submissions of the same image", "Right every time, under the audit", (6.4, 3.4))
    for name, audit in audits.items():
        plots.band(axes, list(audit.retries["robust"]), list(audit.retries["robust"].values()), name)
    retry_axes(axes)
    plots.save(drawing, IMAGES / "retries.png")


def keep_model(run: Path, name: str) -> None:
    """The checkpoint alone, with the name of its start in place of that run's path."""
    config = files.read_json(run / files.CONFIG)
    config["recipe"]["net"] = Path(config["recipe"]["net"]).name
    files.write_json(WEIGHTS / name / files.CONFIG, config)
    shutil.copyfile(run / files.WEIGHTS, WEIGHTS / name / files.WEIGHTS)


def keep(runs: Path) -> None:
    KEPT.mkdir(exist_ok=True)
    for folder in (table.parent for table in runs.glob(f"*/{TABLE}")):
        files.write_text(KEPT / f"{folder.name}.csv", (folder / TABLE).read_text(encoding="utf-8"))
        if folder.name != "bart-gallery":  # its photo is not the project's to hand on
            Image.open(folder / PLOT).convert("RGB").quantize(dither=Image.Dither.NONE).save(
                KEPT / f"{folder.name}.png"
            )


def small_lab(data: str, store: Path) -> Runner:
    return Runner(data, Scale("small"), 0, store.resolve(), torch.device("cpu"), lambda doing: None)


def keep_models(data: str, runs: Path) -> None:
    runner = small_lab(data, runs / STORE)
    for run in (*(main_run(runner.scale, label) for label in MAIN_ROWS), bart.tuned(runner.scale)):
        keep_model(Path(runner.words(run)), run.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar")
    parser.add_argument("runs", type=Path)
    given = parser.parse_args()
    keep(runs := given.runs)
    keep_models(given.cifar, runs)
    publish("noise", noise := noise_rows(runs), KEPT)
    publish("gradients", gradient_rows(runs), KEPT)
    draw_noise(noise)
    draw_retries(runs)
