"""What can be checked of `small` and `paper` without running them."""

from collections import Counter

import numpy as np
import pytest
import torch

import squall
from squall.experiments import EXPERIMENTS, cost, reproduce
from squall.experiments.catalogue import papers
from squall.experiments.cni import MAIN_ROWS
from squall.experiments.parts import SCALES, Scale, Training
from squall.experiments.splits import Splits
from squall.experiments.tables import accuracies, estimate_in, mean_over_images, settings
from squall.nets import registry
from squall.training.recipe import read_recipe


def rows(name, scale, model=None):
    return EXPERIMENTS[name].rows(Scale(scale, model))


@pytest.mark.parametrize("scale", SCALES)
def test_every_declaration_builds_and_has_distinct_rows(scale):
    assert len(EXPERIMENTS) == 15
    nets = set()
    for experiment in EXPERIMENTS.values():
        declared = experiment.rows(Scale(scale))
        assert len(set(declared)) == len(declared)
        assert bool(declared) == (experiment.measures != "nothing")
        for row in declared:
            assert not experiment.axis or experiment.axis in settings(row)
            if isinstance(row.setup.model, Training):
                nets.add(row.setup.model.recipe.net)
    for net in nets - {cost.RESNET50}:
        assert registry.build(net, classes=10, width=2)(torch.rand(2, 3, 8, 8)).shape == (2, 10)


def test_each_published_figure_stands_beside_one_row_at_paper():
    for name, reported in papers().items():
        used = Counter(row.published for row in rows(name, "paper"))
        assert {key: used[key] for key in reported if key != "claim"} == dict.fromkeys(reported.keys() - {"claim"}, 1)


def test_paper_has_the_published_settings():
    default = rows("bart-steps", "paper")[0]
    assert (default.attack.steps, default.attack.draws, default.learned) == (40, 10, True)
    assert (default.setup.k, default.setup.radius, default.setup.images) == (5, 8, 1000)
    assert default.setup.model.start == "timm:resnet50.tv_in1k"
    widest = rows("bart-ensembles", "paper")[-1]
    assert (widest.setup.members, widest.attack.steps, widest.setup.images) == (13, 520, 2000)
    splits = {(row.setup.members, row.setup.k) for row in rows("bart-width-depth", "paper")}
    assert splits == {(members, k) for members in range(1, 17) for k in range(1, 17) if 3 <= members * k <= 16}
    for name in ("cni-placement", "cni-wide-cifar10", "cni-wide-cifar100"):
        for row in rows(name, "paper"):
            assert row.setup.model.recipe == read_recipe(row.setup.model.name) and row.setup.model.limit is None
            assert row.attack.steps == row.setup.model.recipe.steps or row.label == "L2L"


def test_smalls_main_rows_differ_in_their_noise_alone_and_are_long_enough_to_answer():
    main = [row for row in rows("cni-placement", "small") if row.label in MAIN_ROWS]
    assert {(row.setup.images, row.attacked.images) for row in main} == {(2000, 10_000)}
    assert {(row.setup.model.start, row.setup.model.limit) for row in main} == {(None, None)}
    (recipe,) = {row.setup.model.recipe.model_copy(update={"noise": "none", "rank": 0, "about": ""}) for row in main}
    assert (recipe.epochs, recipe.objective, recipe.steps) == (50, "half", 7)
    assert 15 < cost.estimate(EXPERIMENTS.values(), Scale("small")).hours < 40
    assert {row.setup.model.length for row in rows("cni-wide-cifar100", "small")} == {"token"}


def test_shared_work_is_priced_once():
    both = [EXPERIMENTS["bart-gradient-norms"], EXPERIMENTS["bart-gradient-cosines"]]
    assert cost.estimate(both, Scale("small")) == cost.estimate(both[:1], Scale("small"))


def test_a_run_says_first_what_the_work_that_is_left_will_cost_on_its_device(tmp_path, monkeypatch, caplog):
    data = saved(tmp_path, images=np.zeros((10, 4, 4, 3), "u1"), labels=np.arange(10) % 2)
    monkeypatch.setattr(cost, "PACE_IMAGES", 2)
    assert 0.01 < cost.pace(torch.device("cpu")) < 1000
    monkeypatch.setattr(cost, "pace", lambda device: 100)
    monkeypatch.setattr("squall.experiments.running.measure", lambda *_: 1 / 0)
    hours = []
    for trained in (False, True):
        monkeypatch.setattr("squall.experiments.runner.Runner.is_trained", lambda *_, trained=trained: trained)
        with pytest.raises(ZeroDivisionError):
            reproduce("cni-steps", data, tmp_path / "out")
        hours.append(float(caplog.messages[-1].split()[-2]))
    assert hours[0] == pytest.approx(100 * cost.estimate([EXPERIMENTS["cni-steps"]], Scale("small")).hours, abs=0.1)
    assert hours[1] < hours[0] / 4


def test_a_given_model_takes_the_place_of_all_training():
    for name in (name for name in EXPERIMENTS if name.startswith("bart-")):
        assert {row.setup.model for row in rows(name, "small", "timm:other")} <= {"timm:other"}
        assert not any(row.needs_surrogates for row in rows(name, "small", "timm:other"))


def saved(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return str(folder / "data.npz")


def test_data_without_splits_is_divided_and_gets_wrong_classes_as_targets(tmp_path):
    data = saved(tmp_path, images=np.zeros((200, 4, 4, 3), "u1"), labels=np.arange(200) % 4)
    first, again, other = (Splits.open(data, None, None, trains=True, seed=seed) for seed in (0, 0, 1))
    assert (len(first.train), len(first.test)) == (160, 40) and not set(first.train.names) & set(first.test.names)
    assert first.test.names == other.test.names
    assert (first.test.targets != first.test.labels).all() and set(first.test.targets.tolist()) == {0, 1, 2, 3}
    assert torch.equal(first.test.targets, again.test.targets)
    assert not torch.equal(first.test.targets, other.test.targets)
    assert len(Splits.open(data, None, None, trains=False, seed=0).test) == 200


@pytest.mark.parametrize("place", range(5))
def test_the_highest_class_stays_in_training(place, tmp_path):
    data = saved(tmp_path, images=np.zeros((5, 4, 4, 3), "u1"), labels=np.roll([9, 0, 1, 2, 3], place))
    assert 9 in Splits.open(data, None, None, trains=True, seed=0).train.labels


def test_the_data_keeps_its_own_splits_and_targets(tmp_path):
    images, labels = np.zeros((3, 4, 4, 3), "u1"), np.arange(3)
    data = saved(tmp_path, x_train=images, y_train=labels, x_test=images + 1, y_test=labels, targets_test=[2, 2, 0])
    splits = Splits.open(data, None, None, trains=True, seed=0)
    assert len(splits.train) == 3 and splits.test.targets.tolist() == [2, 2, 0]


def test_the_columns_tell_a_weak_attack_from_the_audit(digit_net, some_digits):
    options = {"threat": squall.Linf(0.1), "effort": "quick", "about": {"hardware": "abacus"}}
    audit = squall.audit(digit_net, *some_digits, **options)
    paper = squall.audit(digit_net, *some_digits, attack=squall.attacks.PGD(1, step_size=0.04), **options)
    line = accuracies(paper, audit)
    assert line["clean"] > line["paper"] > line["audit"]
    assert (estimate_in(line, "paper"), line["images"], line["hardware"]) == (paper.robust, 48, "abacus")


def test_the_interval_of_a_gradient_mean_counts_images_and_not_steps():
    found = mean_over_images(torch.tensor([9.0, 10.0, 11.0])[:, None].expand(3, 50))
    assert (found.value, found.high) == pytest.approx((10, 10 + 4.3027 / 3**0.5), abs=1e-3)


def test_the_listing_needs_no_data(squall_command):
    status, output, _ = squall_command("reproduce")
    assert status == 0 and "estimates" in output and all(name in output for name in EXPERIMENTS)


def test_a_run_needs_data_and_a_folder(squall_command):
    status, _, message = squall_command("reproduce", "cni-rank")
    assert status == 2 and "--data and --out" in message


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cni-rnak", {}, "cni-rank"),
        ("cni-rank", {"scale": "huge"}, "smoke"),
        ("cni-rank", {"model": "timm:other"}, "trains its own models"),
        ("cni-rank", {}, "does not exist"),
    ],
)
def test_a_mistake_is_named_and_claims_no_folder(name, options, message, tmp_path):
    with pytest.raises(squall.InputError, match=message):
        reproduce(name, tmp_path / "missing.npz", tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())
