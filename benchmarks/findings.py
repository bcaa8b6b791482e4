"""From the `small` experiments to what docs/findings.md quotes: their tables and plots, paired gains, and models.

    python benchmarks/findings.py CIFAR10 RUNS [--restore]

RUNS holds a folder for each experiment, under its name, and their store. Whatever has not been run is left out.
--restore puts the kept models into the store, so that the experiments train none of them again.
"""

import argparse
import csv
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

from harness import RESULTS, publish
from kept import WEIGHTS, copy_model
from PIL import Image
from published import figures

from squall import Result
from squall.defenses.noise import COLOUR_START, WHITE_START, noises_in
from squall.evaluation.analyses.comparison import gap
from squall.experiments import bart, cni
from squall.experiments.parts import Scale, Training
from squall.experiments.runner import Runner
from squall.experiments.running import PLOT, STORE, TABLE
from squall.experiments.tables import RETRIES
from squall.reports import plots
from squall.runtime import files
from squall.runtime.processes import pick_device
from squall.training.state import METRICS

KEPT = RESULTS / "experiments"
# The gallery's photo is not the project's to hand on, and token runs show only that the code runs.
NOT_KEPT = ("bart-gallery", "cni-wide-cifar10", "cni-wide-cifar100")
Row = dict[str, Any]


def kept_runs(scale: Scale) -> list[Any]:
    return [*(cni.main_run(scale, label) for label in cni.MAIN_ROWS), bart.plain(scale), bart.tuned(scale)]


def restore(runner: Runner, run: Training) -> None:
    if (WEIGHTS / run.name / METRICS).exists() and not runner.place(run).exists():
        copy_model(WEIGHTS / run.name, runner.place(run))


def keep_tables(runs: Path) -> None:
    for folder in (table.parent for table in runs.glob(f"*/{TABLE}") if table.parent.name not in NOT_KEPT):
        files.write_text(KEPT / f"{folder.name}.csv", (folder / TABLE).read_text(encoding="utf-8"))
        Image.open(folder / PLOT).convert("RGB").quantize(dither=Image.Dither.NONE).save(KEPT / f"{folder.name}.png")


def noise_rows(runner: Runner) -> list[Row]:
    """Each main row whose model is trained, against each row before it."""
    found = {
        row.label: {"pgd": runner.under_paper_attack(row), "audit": runner.under_audit(row.setup)}
        for row in cni.main_rows(runner.scale)
        if isinstance(row.setup.model, Training) and runner.is_trained(row.setup.model)
    }
    pairs = [*zip(list(found)[:1], found, strict=False), *combinations(found, 2)]
    return [{"model": own, "against": other} | figures(found[own], found[other]) for other, own in pairs]


def draw_layers(runner: Runner, run: Training) -> None:
    white, coloured = zip(*(noise.parts() for noise in noises_in(runner.classifier(run).module).values()), strict=True)
    drawing, axes = plots.figure("Layer", "Size, in deviations of the weights", (6.4, 3.4))
    layers = range(1, len(white) + 1)
    for label, sizes, start in (("White", white, WHITE_START), ("Coloured", coloured, COLOUR_START)):
        (line,) = axes.plot(layers, sizes, "o-", markersize=4, label=label)
        axes.axhline(start, color=line.get_color(), linestyle=":", label=f"{label}, at the start")
    axes.set(xticks=layers, ylim=(0, None))
    plots.legend(axes)
    plots.save(drawing, KEPT / "layers.png")


def results(folder: Path) -> Iterator[tuple[dict[str, str], Result, Result]]:
    """Each line of an experiment's table, with its result under the paper's attack and under the audit."""
    with (folder / TABLE).open(encoding="utf-8-sig") as file:
        for line in csv.DictReader(file):
            yield line, Result.load(folder / line["paper_folder"]), Result.load(folder / line["audit_folder"])


def gradient_rows(folder: Path) -> list[Row]:
    lines = {(line["attack"], int(line["steps"])): found for line, *found in results(folder)}
    rows = []
    for steps in sorted({steps for _, steps in lines}):
        (learned, audit), (exact, _) = lines["PGD, learned", steps], lines["PGD, exact", steps]
        row = {"steps": steps} | gap(learned, exact, "attacked").columns("gap") | audit.clean.columns("clean")
        for name, result in {"learned": learned, "exact": exact, "audit": audit}.items():
            row |= result.robust.columns(name) | result.with_retries(RETRIES).columns(f"{name}_retries")
        rows.append(row | audit.with_retries(RETRIES, clean=True).columns("clean_retries"))
    return rows


def keep(runner: Runner, runs: Path) -> None:
    keep_tables(runs)
    for run in filter(runner.is_trained, kept_runs(runner.scale)):
        copy_model(runner.place(run), WEIGHTS / run.name)
    if noise := noise_rows(runner):
        publish("noise", noise, KEPT)
    if runner.is_trained(coloured := cni.main_run(runner.scale, "CNI-W")):
        draw_layers(runner, coloured)
    if (runs / "bart-steps" / TABLE).exists():
        publish("gradients", gradient_rows(runs / "bart-steps"), KEPT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar")
    parser.add_argument("runs", type=Path)
    parser.add_argument("--restore", action="store_true")
    given = parser.parse_args()
    runner = Runner(given.cifar, Scale("small"), 0, given.runs.resolve() / STORE, pick_device(None), lambda _: None)
    if given.restore:
        for run in kept_runs(runner.scale):
            restore(runner, run)
    else:
        keep(runner, given.runs)
