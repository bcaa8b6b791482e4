"""A run's folder answers for one job, and its model for the classes, size and images that it was trained on."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import squall
from squall.data import open_data
from squall.models import open_model
from squall.training.loop import Diverged

PLAIN = {"objective": "clean", "epochs": 2, "batch_size": 16, "shift": 0, "flip": False, "validation": 0}

pytestmark = pytest.mark.usefixtures("no_curves")


def network(activation=nn.ReLU, seed=0, inputs=64, outputs=10):
    with squall.seeded(seed):
        return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 16), activation(), nn.Linear(16, outputs))


def stop_after_an_epoch(progress):
    if progress.history:
        raise KeyboardInterrupt


@pytest.fixture
def data(digits):
    return digits[0][:256], digits[1][:256]


@pytest.fixture
def pets(tmp_path):
    """Class folders without splits: dark cats and light dogs, of 8 pixels."""
    random = np.random.default_rng(0)
    for number in range(48):
        (folder := tmp_path / "pets" / ("cat", "dog")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(100, size=(8, 8), dtype=np.uint8) + 150 * (number % 2)).save(
            folder / f"{number}.png"
        )
    return tmp_path / "pets"


def test_each_change_is_refused_by_name(data, tmp_path):
    images, labels = data
    squall.train(network(), TensorDataset(*data), out=tmp_path, **PLAIN)
    darker, corrected = images.clone(), labels.clone()
    darker[1::2] /= 2
    corrected[101:116:2] = 0
    for net, given, words in [
        (network(nn.Tanh), data, "network: layers was different"),
        (network(), (darker, labels), "data was different"),
        (network(), TensorDataset(images, corrected), "the labelling was different"),
        (network(seed=1), data, "starting weights was different"),
    ]:
        with pytest.raises(squall.InputError, match=words):
            squall.train(net, given, out=tmp_path, **PLAIN)


def test_a_script_that_draws_new_weights_resumes_and_other_trained_ones_do_not(data, tmp_path, same_weights):
    with pytest.raises(KeyboardInterrupt):
        squall.train(network(), data, out=tmp_path, progress=stop_after_an_epoch, **PLAIN)
    with pytest.raises(squall.InputError, match="starting weights"):
        squall.train(squall.train(network(), data, **PLAIN | {"epochs": 20}), data, out=tmp_path, **PLAIN)
    assert same_weights(
        squall.train(network(seed=1), data, out=tmp_path, **PLAIN), squall.train(network(), data, **PLAIN)
    )


def test_a_copy_of_the_data_resumes(pets, tmp_path, same_weights):
    options = PLAIN | {"out": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt):
        squall.train(network(outputs=2), pets, progress=stop_after_an_epoch, **options)
    moved = shutil.copytree(pets, tmp_path / "copy", copy_function=shutil.copyfile)
    assert same_weights(
        squall.train(network(outputs=2), moved, **options), squall.train(network(outputs=2), pets, **PLAIN)
    )


def test_a_model_without_its_state_is_kept(data, tmp_path, same_weights):
    finished = squall.train(network(), data, out=tmp_path / "finished", **PLAIN)
    with pytest.raises(KeyboardInterrupt):
        squall.train(network(), data, out=tmp_path / "partial", progress=stop_after_an_epoch, **PLAIN)
    for name in ("finished", "partial"):
        (tmp_path / name / "state.safetensors").unlink()
    steps = []
    assert same_weights(
        squall.train(network(), data, out=tmp_path / "finished", progress=steps.append, **PLAIN), finished
    )
    assert len(steps) == 1
    with pytest.raises(squall.InputError, match=r"state\.safetensors that resuming needs is gone"):
        squall.train(network(), data, out=tmp_path / "partial", **PLAIN)


def test_a_run_that_diverged_at_once_takes_its_cure(data, tmp_path):
    with pytest.raises(Diverged, match=r"epoch 1\. Set lr below"):
        squall.train(network(), data, out=tmp_path, lr=1e30, **PLAIN)
    assert squall.score(squall.train(network(), data, out=tmp_path, lr=0.1, **PLAIN), *data).value > 0.2


def test_an_audit_of_the_training_images_is_not_trusted(pets, tmp_path, squall_command):
    squall.train(None, pets, net="resnet8", width=4, out=tmp_path / "run", **PLAIN)
    words = ("--eps", "1/255", "--effort", "quick", "--json", "--out", tmp_path / "audit")
    summary = json.loads(squall_command("audit", tmp_path / "run", pets, *words)[1])
    assert (summary["trusted"], summary["findings"][0]["name"]) == (False, "training_images")
    others = open_data(pets, "train")
    result = squall.audit(
        squall.load(tmp_path / "run"), others.load(range(48)).flip(3), others.labels, threat=squall.Linf(0)
    )
    assert {check.name: check.status for check in result.checks}["unseen_images"] == "passed"


def test_training_follows_the_models_own_class_order(pets, tmp_path):
    net = network(outputs=2)
    net.classes = ["dog", "cat"]
    trained = squall.train(net, pets, out=tmp_path / "run", **PLAIN | {"epochs": 10})
    assert squall.score(trained, open_data(pets, classes=net.classes)).value == 1
    assert squall.load(tmp_path / "run", network(outputs=2)).classes == ["dog", "cat"]
    for call in (squall.train, lambda *given: squall.audit(*given, threat=squall.Linf(0))):
        with pytest.raises(squall.InputError, match="class 0 is 'cat' in the data and 'dog' in the model"):
            call(net, open_data(pets, "train"))


def test_a_run_keeps_the_size_that_it_was_trained_at(pets, tmp_path, squall_command):
    squall.train(None, pets, net="resnet8", width=4, out=tmp_path / "run", **PLAIN)
    for file in pets.glob("*/*.png"):
        Image.open(file).resize((24, 24)).convert("RGB").save(file)
    assert open_model(tmp_path / "run").resize.size == (8, 8)
    words = ("--eps", "0", "--effort", "quick", "--no-checks", "--json", "--out", tmp_path / "audit")
    assert json.loads(squall_command("audit", tmp_path / "run", pets, *words)[1])["settings"]["shape"] == [1, 8, 8]
    assert squall_command("predict", tmp_path / "run", pets / "cat" / "0.png")[0] == 0


def test_a_module_of_ones_own_is_not_recorded_as_the_recipes_network(data, tmp_path):
    squall.train(network(), data, "bart-finetune", barrage=0, out=tmp_path, **PLAIN)
    assert "timm" not in (tmp_path / "config.json").read_text() + (tmp_path / "settings.json").read_text()


@pytest.mark.parametrize("setting", [{"width": 100_000}, {"net": "resnet6000002"}, {"noise": "weights", "rank": 10**6}])
def test_a_network_past_the_limits_is_refused_before_it_is_built(data, setting):
    with pytest.raises(squall.InputError, match="over the limit"):
        squall.train(None, data, **PLAIN | setting)
