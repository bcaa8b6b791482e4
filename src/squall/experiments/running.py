"""`reproduce`: from an experiment's name to its folder."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from squall import transforms
from squall.core.errors import InputError
from squall.core.validation import at_least, one_of
from squall.data import Resize, open_data
from squall.evaluation.result import Result
from squall.experiments import cost, tables
from squall.experiments.catalogue import EXPERIMENTS, published
from squall.experiments.drawing import draw
from squall.experiments.parts import Experiment, Row, Scale
from squall.experiments.runner import Runner
from squall.experiments.tables import Line
from squall.reports.exports import write_table
from squall.reports.preview import TILE, contact_sheet
from squall.runtime import files
from squall.runtime.processes import pick_device
from squall.runtime.progress import announce

TABLE, PLOT, RAW, STORE = "table.csv", "plot.png", "raw", "squall-store"


def reproduce(
    name: str,
    data: str | Path,
    out: str | Path,
    *,
    scale: str = "small",
    seed: int = 0,
    model: str | None = None,
    store: str | Path | None = None,
    device: str | torch.device | None = None,
    progress: Callable[[int, int, str], None] = lambda done, count, doing: None,
) -> list[Line]:
    """Run one of `EXPERIMENTS`, write table.csv, plot.png and raw/ to `out`, and return the table's lines.

    The same call again resumes.

    Args:
        scale: "smoke", "small" or "paper".
        model: For BaRT's experiments, the MODEL to put behind the barrage in place of one trained on `data`.
        store: Where models, surrogates and audits are kept for all experiments; by default squall-store beside `out`.
        progress: Called with the number of rows that are done, the number in all, and the work in hand.
    """
    one_of(EXPERIMENTS, experiment=name)
    at_least(0, seed=seed)
    experiment, size, folder = EXPERIMENTS[name], Scale(scale, model), Path(out).expanduser().resolve()
    if model and not name.startswith("bart-"):
        raise InputError(f"{name} compares ways of training, so it trains its own models; leave out the model")
    rows, lines = experiment.rows(size), list[Line]()
    shared = Path(store or folder.parent / STORE).expanduser().resolve()
    runner = Runner(
        str(data), size, seed, shared, pick_device(device), lambda doing: progress(len(lines), len(rows), doing)
    )

    # Opened first, so that a mistyped path or model does not reserve the folder.
    images = runner.splits(rows[0].setup.model).test if rows else open_data(data, "train")
    settings = {"experiment": name, "scale": scale, "seed": seed, "model": model, "data": images.fingerprint()}
    with files.reserved(folder, settings, (TABLE, PLOT, RAW)):
        if experiment.measures == "nothing":
            fitted = images if max(images.shape) <= TILE else open_data(data, "train", resize=Resize((TILE, TILE)))
            contact_sheet(fitted[0][0], folder / PLOT, seed)
            lines += [{"transform": each, "group": transforms.get(each).group} for each in transforms.names()]
        else:
            if scale != "smoke":
                hours = cost.estimate([experiment], size, runner.is_trained).hours * cost.pace(runner.device)
                announce(f"On this device, and on the paper's data, {name}", 3600 * hours)
            for row in rows:
                lines.append(measure(experiment, row, runner, folder))
            draw(experiment, lines, folder / PLOT)
        write_table(folder / TABLE, lines)
    return lines


def measure(experiment: Experiment, row: Row, runner: Runner, folder: Path) -> Line:
    if experiment.measures == "accuracy":
        paper, audit = runner.under_paper_attack(row), runner.under_audit(row.setup)
        figures = tables.accuracies(paper, audit)
        places = {"paper_folder": keep(paper, folder), "audit_folder": keep(audit, folder)}
    else:
        found, hardware = runner.gradients(row)
        figures = tables.statistics(found, experiment.measures) | {"hardware": hardware}
        places = {"folder": f"{RAW}/{'learned' if row.learned else 'exact'}-k{row.setup.k}"}
        found.save(folder / places["folder"])
    training = tables.training(row, runner.words(row.setup.model), runner.scale)
    return tables.settings(row) | published(experiment, row) | figures | training | places


def keep(result: Result, folder: Path) -> str:
    """Give `folder` its own copy of an audit from the store, and return where that is within it."""
    source = Path(result.folder or "")
    place = f"{RAW}/{source.name}"
    shutil.copytree(source, folder / place, copy_function=link, dirs_exist_ok=True)
    return place


def link(source: str, target: str) -> None:
    """A hard link where the disk allows one, since adversarial images are large."""
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
