"""All the experiments at `smoke`, in one parent folder, so that they share their models."""

import csv
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
from PIL import Image

from squall import InputError
from squall.evaluation.result import Result
from squall.experiments import EXPERIMENTS, reproduce
from squall.experiments.parts import Scale
from squall.experiments.runner import Runner


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("experiments"), np.random.default_rng(0)
    np.savez(folder / "data.npz", images=random.integers(256, size=(40, 8, 8, 3), dtype="u1"), labels=np.arange(40) % 3)
    return folder


@pytest.fixture(scope="module")
def table(parent):
    """Runs an experiment unless that is done, and reads its table."""

    def read(name):
        if not (parent / name / "table.csv").exists():
            reproduce(name, parent / "data.npz", parent / name, scale="smoke")
        with (parent / name / "table.csv").open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    return read


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("*/*/*") if path.stem in ("state", "result")}


@pytest.mark.parametrize("name", [name for name, each in EXPERIMENTS.items() if each.measures == "accuracy"])
def test_each_line_gives_the_figures_of_the_audits_that_it_names(name, table, parent):
    lines, rows = table(name), EXPERIMENTS[name].rows(Scale("smoke"))
    assert np.asarray(Image.open(parent / name / "plot.png")).std() > 0
    for line, row in zip(lines, rows, strict=True):
        paper, audit = (Result.load(parent / name / line[f"{kind}_folder"]) for kind in ("paper", "audit"))
        for column, estimate in {"clean": audit.clean, "paper": paper.robust, "audit": audit.robust}.items():
            written = [float(line[column + end]) for end in ("", "_low", "_high")]
            assert written == pytest.approx([estimate.value, estimate.low, estimate.high], abs=1e-5)
        (attack,) = paper.settings["attacks"]
        assert f"draws={row.attack.draws}" in attack and not paper.settings["repair"]
        assert not audit.settings["attacks"] and audit.settings["repair"]
        assert (paper.settings["data"] == audit.settings["data"]) == (not row.images)
        assert int(line["paper_images"]) == row.attacked.images
        assert paper.threat.eps == audit.threat.eps == pytest.approx(int(line["radius"]) / 255)
        assert (paper.settings["parts"]["model"] != audit.settings["parts"]["model"]) == row.needs_surrogates
        assert audit.random == (bool(row.setup.k) or row.setup.model.recipe.noise != "none")
        assert (audit.success is not None) == bool(line.get("audit_success")) == row.setup.targeted
        assert (line["images"], line["run"], line["epochs"]) == (str(row.setup.images), "smoke", "1")
        assert line["trusted"] == str(audit.trusted) and line["hardware"]


@pytest.mark.parametrize(("name", "of", "first"), [("norms", "norm", "57.65"), ("cosines", "cosine", "0.283")])
def test_gradient_statistics_differ_by_gradient_only_behind_a_barrage(name, of, first, table, parent):
    lines = {(line["attack"], line["k"]): line for line in table(f"bart-gradient-{name}")}
    assert lines["PGD, learned", "0"]["mean"] == lines["PGD, exact", "0"]["mean"]
    assert lines["PGD, learned", "1"]["mean"] != lines["PGD, exact", "1"]["mean"]
    assert (lines["PGD, learned", "0"]["published_mean"], lines["PGD, exact", "0"]["published_mean"]) == (first, "")
    assert [line["recipe"] for line in lines.values()] == ["clean-resnet20", "bart-resnet20"] * 2
    for line in lines.values():
        assert float(line["mean_low"]) < float(line["mean"]) < float(line["mean_high"])
        with (parent / f"bart-gradient-{name}" / line["folder"] / "table.csv").open() as file:
            assert line["median"] == next(raw["median"] for raw in csv.DictReader(file) if raw["of"] == of)


def test_the_gallery_shows_every_transform(table, parent):
    assert len({line["transform"] for line in table("bart-gallery")}) == 25
    assert Image.open(parent / "bart-gallery" / "plot.png").width > 7 * 224


def test_published_percentages_become_shares(table):
    line = next(line for line in table("cni-placement") if line["model"] == "CNI-W")
    columns = ("published_clean", "published_attacked", "published_attacked_deviation")
    assert [line[column] for column in columns] == ["0.7848", "0.4884", "0.0055"]


def test_a_line_names_the_run_that_its_model_went_on_from(table):
    assert {(line["start_recipe"], line["start_epochs"]) for line in table("cni-rank")} == {("pni-w-resnet20", "1")}


def test_experiments_share_models_and_audits(table, parent):
    placed = next(line for line in table("cni-placement") if line["model"] == "CNI-W")
    assert {line["audit_folder"] for line in table("cni-steps")} == {placed["audit_folder"]}
    table("cni-black-box")
    assert len(list((parent / "squall-store" / "models").glob("half-resnet20-seed0-*"))) == 1


def test_a_second_run_does_only_what_is_missing(table, parent):
    before, store = table("cni-radius"), parent / "squall-store"
    lost = store / "audits" / before[1]["audit_folder"].removeprefix("raw/") / "result.json"
    earlier = stamps(store)
    lost.unlink()
    (parent / "cni-radius" / "table.csv").unlink()
    assert table("cni-radius") == before
    assert [path for path, stamp in stamps(store).items() if stamp != earlier[path]] == [lost]


def test_a_store_that_has_moved_trains_nothing_again(table, parent, tmp_path):
    table("cni-rank")
    moved = shutil.copytree(parent / "squall-store" / "models", tmp_path / "models").parent
    runner, before = (
        Runner(str(parent / "data.npz"), Scale("smoke"), 0, moved, torch.device("cpu"), print),
        stamps(moved),
    )
    runner.words(EXPERIMENTS["cni-rank"].rows(runner.scale)[1].setup.model)
    assert stamps(moved) == before != {}


def test_a_piece_of_work_belongs_to_one_process_at_a_time(tmp_path):
    first, second = (Runner("", Scale("smoke"), 0, tmp_path, torch.device("cpu"), print) for _ in range(2))

    def enter(*causes):
        with second.folder("models", "run", *causes) as folder:
            return folder

    with ThreadPoolExecutor() as pool, first.folder("models", "run", "same") as held:
        waiting = pool.submit(enter, "same")
        assert pool.submit(enter, "other").result() != held
        assert not wait([waiting], timeout=0.2).done
    assert waiting.result() == held


def test_other_settings_into_a_folder_are_refused(table, parent):
    table("cni-steps")
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        reproduce("cni-steps", parent / "data.npz", parent / "cni-steps", scale="smoke", seed=1)


BRIGHTEST_CHANNEL = """
from torch import nn


def make():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
"""


def test_a_given_model_is_not_trained_and_falls_as_its_margin_says(tmp_path, squall_command):
    labels = np.arange(6) % 3
    images = np.broadcast_to((120 + 6 * np.eye(3, dtype="u1"))[labels, None, None], (6, 8, 8, 3))
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    (tmp_path / "model.py").write_text(BRIGHTEST_CHANNEL)
    status, output, _ = squall_command(
        *("reproduce", "bart-radius", "--data", tmp_path / "data.npz", "--scale", "smoke"),
        *("--model", f"{tmp_path / 'model.py'}:make", "--store", tmp_path / "kept", "--out", tmp_path / "out"),
    )
    assert status == 0 and "Undefended" in output
    with (tmp_path / "out" / "table.csv").open() as file:
        undefended = [line for line in csv.DictReader(file) if line["model"] == "Undefended"]
    assert [(line["clean"], line["paper"], line["audit"]) for line in undefended] == [("1", "0", "0")] * 2
    assert {path.name for path in (tmp_path / "kept").iterdir()} == {".locks", "audits", "surrogates"}
