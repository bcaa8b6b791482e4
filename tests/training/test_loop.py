import copy
import json
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import squall
from squall.nets.registry import build
from squall.runtime import files
from squall.runtime.fast import Plan
from squall.training.job import prepare
from squall.training.learner import choose_plan
from squall.training.loop import Diverged
from squall.training.recipe import read_recipe
from squall.training.trainer import Trainer


def history(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_the_model_and_the_generators_come_back_untouched(net, few, quick, same_weights):
    net[0].requires_grad_(False)
    before, state = copy.deepcopy(net), torch.get_rng_state()
    with torch.inference_mode():
        trained = squall.train(net, few, **quick)
    assert same_weights(net, before) and net.training and all(p.grad is None for p in net.parameters())
    assert torch.equal(torch.get_rng_state(), state)
    assert not trained.training and torch.equal(trained[0].weight, net[0].weight)
    assert not torch.equal(trained[4].weight, net[4].weight)


def test_one_seed_gives_one_result(few, quick, same_weights):
    first, again, other = (squall.train(None, few, "cni-w-resnet20", seed=s, net="resnet8", **quick) for s in (0, 0, 1))
    assert same_weights(first, again) and not same_weights(first, other)


def test_batch_norm_can_keep_its_statistics_and_still_learn(net, few, quick):
    norm = squall.train(net, few, keep_statistics=True, **quick)[1]
    assert torch.equal(norm.running_var, net[1].running_var) and not torch.equal(norm.weight, net[1].weight)


def test_the_average_is_what_is_kept_and_training_goes_on_from_its_own_weights(net, few, quick):
    def run(average):
        steps = []
        hook = register_optimizer_step_post_hook(lambda o, *_: steps.append(o.param_groups[0]["params"][0].clone()))
        model = squall.train(net, few, **quick, average=average, validation=0)
        hook.remove()
        return model[0].weight, torch.stack(steps)

    (last, plain_steps), (averaged, steps) = run(0), run(0.5)
    assert torch.equal(steps, plain_steps) and torch.equal(last, steps[-1]) and len(steps) == 6
    expected = steps[:3].mean(0)
    for step in steps[3:]:
        expected = expected + (step - expected) / 3
    torch.testing.assert_close(averaged, expected)


def test_a_run_that_goes_on_from_another_keeps_its_learned_noise(few, quick, tmp_path, no_curves):
    first = squall.train(None, few, "cni-w-resnet20", net="resnet8", rank=1, out=tmp_path, **quick)
    second = prepare(None, few, read_recipe("cni-w-resnet20", net=str(tmp_path), rank=2)).model
    for earlier, later in zip(first.noises().values(), second.noises().values(), strict=True):
        assert torch.equal(later.diagonal, earlier.diagonal) and torch.equal(later.factor[:1], earlier.factor)
        assert later.diagonal.std() > 0 and later.factor[1].any()


def test_a_run_of_a_release_with_fewer_settings_is_the_same_job(net, few, quick, tmp_path, no_curves):
    squall.train(net, few, out=tmp_path, **quick)
    stored = files.read_json(tmp_path / files.SETTINGS)
    files.write_json(tmp_path / files.SETTINGS, {key: value for key, value in stored.items() if key != "average"})
    squall.train(net, few, out=tmp_path, **quick)
    with pytest.raises(squall.InputError, match="average"):
        squall.train(net, few, out=tmp_path, average=0.5, **quick)


def test_a_step_that_cannot_be_captured_runs_without_a_graph(net, few, quick, same_weights, monkeypatch):
    expected = squall.train(net, few, **quick)
    monkeypatch.setattr("squall.training.trainer.choose_plan", lambda *_: Plan(graph=True))
    with pytest.warns(UserWarning, match="CUDA graph failed") as warned:
        assert same_weights(squall.train(net, few, **quick), expected)
    assert len(warned) == 1


class Killed(BaseException):
    pass


def kill_after(step):
    def watch(progress):
        if progress.step == step:
            raise Killed

    return watch


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "half", "noise": "both", "optimizer": "ranger", "batch_size": 24},
        {"objective": "mma", "average": 0.3},
        {"objective": "iaat", "precision": "bfloat16"},
        {"objective": "l2l", "attacker_width": 2},
        {"objective": "adapt", "barrage": (0, 2), "exclude": ["denoise", "zoom"], "optimizer": "adamw"},
    ],
    ids=lambda settings: settings["objective"],
)
def test_a_resumed_run_ends_on_the_same_bits(settings, net, few, quick, tmp_path, no_curves):
    settings = quick | {"epochs": 4} | settings
    squall.train(net, few, out=tmp_path / "unbroken", **settings)
    for step in (2, 5, 10):
        with pytest.raises(Killed):
            squall.train(net, few, out=tmp_path / "broken", progress=kill_after(step), **settings)
    seen = []
    squall.train(net, few, out=tmp_path / "broken", progress=lambda progress: seen.append(progress.step), **settings)
    assert seen[0] >= 8
    unbroken, broken = (files.read_tensors(tmp_path / name / "state.safetensors") for name in ("unbroken", "broken"))
    assert unbroken.keys() == broken.keys()
    assert all(torch.equal(unbroken[name], broken[name]) for name in unbroken.keys() - {"notes"})


def test_an_unfinished_run_of_the_first_release_goes_on(tmp_path, no_curves):
    folder = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "run")
    before, net = history(folder), nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    data = torch.arange(128, dtype=torch.uint8).view(32, 1, 2, 2), torch.arange(32) // 16
    squall.train(net, data, "cni-w-resnet20", epochs=2, batch_size=8, out=folder)
    assert len(before) == 1 and history(folder)[:-1] == before


def test_a_full_disk_at_any_write_loses_nothing(net, few, quick, tmp_path, monkeypatch, no_curves, same_weights):
    unbroken, rename = squall.train(net, few, **quick), Path.replace
    for fatal in range(11):  # the settings, then five files an epoch
        out, writes = tmp_path / str(fatal), count()

        def failing(source, target, writes=writes, fatal=fatal):
            if next(writes) == fatal:
                raise OSError(28, "No space left on device")
            return rename(source, target)

        monkeypatch.setattr(Path, "replace", failing)
        with pytest.raises(OSError, match="No space"):
            squall.train(net, few, out=out, **quick)
        squall.train(net, few, out=out, **quick)
        assert same_weights(squall.load(out, net), unbroken)
        assert [row["epoch"] for row in history(out)] == [1, 2]


def test_other_settings_data_or_networks_are_refused(net, few, quick, tmp_path, no_curves):
    squall.train(net, few, out=tmp_path, **quick)
    with pytest.raises(squall.InputError, match="epochs was 2 and is now 3"):
        squall.train(net, few, out=tmp_path, **quick | {"epochs": 3})
    with pytest.raises(squall.InputError, match="data was"):
        squall.train(net, (1 - few[0], few[1]), out=tmp_path, **quick)
    with pytest.raises(squall.InputError, match="network was"):
        squall.train(None, few, out=tmp_path, **quick)


@pytest.fixture
def scripted(monkeypatch):
    """Lets a test dictate each epoch's metrics, and gives it each epoch's model."""

    def script(**columns):
        models = []

        def measure(trainer, epoch):
            models.append(copy.deepcopy(trainer.model))
            return {"lr": 0.1} | {name: values[epoch] for name, values in columns.items()}

        monkeypatch.setattr(Trainer, "measure", measure)
        return models

    return script


@pytest.mark.parametrize(
    ("select", "validation", "kept"), [("clean", 0.5, 2), ("attacked", 0.5, 1), ("last", 0.5, 3), ("clean", 0.05, 3)]
)
def test_the_best_held_out_epoch_is_kept(
    select, validation, kept, scripted, net, digits, tmp_path, no_curves, same_weights
):
    models = scripted(clean=[0.9, 0.9, 0.8], attacked=[0.5, 0.4, 0.3])
    model = squall.train(net, digits, objective="clean", epochs=3, select=select, validation=validation, out=tmp_path)
    assert same_weights(model, models[kept - 1]) and same_weights(model, squall.load(tmp_path, net))
    assert files.read_json(tmp_path / "config.json")["epoch"] == kept


def test_the_guard_stops_and_rolls_back(scripted, net, few, quick, tmp_path, same_weights):
    models = scripted(guard=[0.5, 0.35, 0.1, 0.1])
    for _ in range(2):  # the run stays stopped when it is resumed
        with pytest.warns(UserWarning, match="fell from 35% to 10% in epoch 3"):
            model = squall.train(net, few, "fast-resnet20", out=tmp_path, **quick | {"epochs": 4})
        assert len(models) == 3 and same_weights(model, models[1])
    assert "catastrophic overfitting" in (tmp_path / "curves.html").read_text("utf-8")


def test_divergence_stops_the_run_and_leaves_the_last_good_checkpoint(net, few, quick, tmp_path):
    with pytest.raises(Diverged, match=r"diverged in epoch 2.* lr below 0\.1"):
        squall.train(net, few, drops=[0.5], drop_factor=1e30, out=tmp_path, **quick)
    assert len(history(tmp_path)) == 1 and squall.load(tmp_path, net)(few[0]).isfinite().all()
    assert "diverged in epoch 2" in (tmp_path / "curves.html").read_text("utf-8")


def test_the_log_and_the_page_show_accuracy_and_noise_by_layer(digits, quick, tmp_path):
    net = nn.Sequential(nn.Flatten())
    net.add_module("<script>", nn.Linear(64, 10))
    squall.train(net, digits, "cni-w-resnet20", out=tmp_path, **quick | {"eps": 0.1, "shift": 0, "flip": False})
    last = history(tmp_path)[-1]
    assert last["clean"] > 0.75 and last["clean"] > last["attacked"] + 0.1
    assert 0.1 < last["noise"]["<script>.weight"] < 0.5
    page = (tmp_path / "curves.html").read_text("utf-8")
    assert page.count("<svg") == 3 and f"{last['clean']:.1%}" in page
    assert "&lt;script&gt;.weight" in page and "<script>" not in page


class Viewing(nn.Module):
    """Channels-last memory breaks its `view`."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 2, 1), nn.Linear(2 * 32 * 32, 2)

    def forward(self, images):
        return self.head(self.conv(images).view(len(images), -1))


class Delicate(nn.Module):
    """bfloat16 rounds its signal away."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)

    def forward(self, images):
        return (self.conv(images) + 1000 - 1000).square().mean((2, 3))


@pytest.mark.parametrize(
    ("make", "hardware", "expected"),
    [
        (lambda: squall.inject_noise(build("resnet8", classes=2)), True, Plan(bfloat16=True, channels_last=True)),
        (lambda: build("resnet8", classes=2), False, Plan(channels_last=True)),
        (Viewing, True, Plan(bfloat16=True)),
        (Delicate, True, Plan(channels_last=True)),
    ],
)
def test_the_plan_uses_only_what_the_hardware_has_and_the_model_survives(make, hardware, expected, monkeypatch):
    monkeypatch.setattr("squall.runtime.planner.has_fast_bfloat16", lambda device: hardware)
    monkeypatch.setattr("squall.runtime.winograd.available", lambda: False)
    assert choose_plan(make(), read_recipe(), torch.rand(32, 3, 32, 32), pixels=10**12, net="resnet8") == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net, x, y: ((net, x, y), {}), r"train\(model, \(images, labels\)\)"),
        (lambda net, x, y: ((net, x), {}), "no labels"),
        (lambda net, x, y: ((net, (x * 255, y)), {}), "divide them by 255"),
        (lambda net, x, y: ((net, (x, y + 1)), {}), "counted from 1"),
        (lambda net, x, y: ((net, (x.repeat(1, 3, 1, 1), y)), {}), r"cannot take images of shape \(3, 8, 8\)"),
        (lambda net, x, y: ((None, (x, y * 0)), {}), "only one class"),
        (lambda net, x, y: ((net, (x[:2], y[:2])), {}), "give more images"),
        (lambda net, x, y: ((net.append(nn.Softmax(1)), (x, y)), {}), "remove its last softmax"),
        (lambda net, x, y: ((net.requires_grad_(False), (x, y)), {}), "requires a gradient"),
        (lambda net, x, y: ((squall.inject_noise(net), (x, y), "cni-w-resnet20"), {}), "already has injected noise"),
        (lambda net, x, y: ((nn.Sequential(squall.Barrage(), net), (x, y), "bart-resnet20"), {}), "adds another"),
        (lambda net, x, y: ((None, x), {"objective": "adapt", "barrage": 1}), "cannot teach"),
        (lambda net, x, y: ((net, (x, y)), {"eps": 8}), "8/255"),
        (lambda net, x, y: ((net, (x, y)), {"device": "gpu"}), "device='gpu'"),
        (lambda net, x, y: ((net, (x, y)), {"learning_rate": 1}), "'learning_rate' is unknown"),
    ],
)
def test_a_mistake_is_named_before_the_folder_is_claimed(change, message, net, few, tmp_path):
    arguments, settings = change(net, *few)
    with pytest.raises(squall.InputError, match=message):
        squall.train(*arguments, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_running_out_of_memory_halves_the_batch_and_learns_the_same():
    class Cramped(nn.Sequential):
        def forward(self, images):
            if len(images) > self.room:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().forward(images)

    model, weights = Cramped(nn.Flatten(), nn.Linear(64, 10)), []
    for model.room in (128, 40):
        weights.append(squall.train(model, squall.data.digits("train"), objective="clean", epochs=1)[1].weight)
    assert torch.allclose(*weights, atol=1e-5)
    assert not torch.allclose(weights[0], model[1].weight, atol=1e-2)
