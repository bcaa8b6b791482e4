"""Checkpoints, outputs and data as other people's tools leave them."""

import argparse
import pickle
import struct
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, Subset
from toys import Wrapped, exact_accuracy, linear

import squall
from squall import InputError, Linf
from squall.models import open_model
from squall.models.weights import load_weights
from squall.runtime import progress

THREAT = Linf(0.02)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def network(classes=10):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, classes)).eval()


def under(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung").absolute(),)


SAVED = {
    "plain": lambda w: w,
    "DataParallel": lambda w: under("module.", w),
    "compiled, in a dict": lambda w: {
        "net": under("_orig_mod.", w),
        "acc": np.float64(0.9),
        "optimizer": {0: torch.ones(1)},
    },
    "Lightning": lambda w: {
        "state_dict": under("model.", w) | {"loss.weight": torch.ones(3)},
        "hyper_parameters": argparse.Namespace(folder=Path("data")),
    },
    "without counters": lambda w: {key: value for key, value in w.items() if "tracked" not in key},
}


@pytest.mark.parametrize("form", [*SAVED, "safetensors"])
def test_weights_load_in_any_wrapping_and_set_the_classes(form):
    trained, net, images = network(3), network(), torch.rand(2, 3, 8, 8)
    if form in SAVED:
        torch.save(SAVED[form](trained.state_dict()), file := "tuned.pt")
    else:
        save_file(under("module.", trained.state_dict()), file := "tuned.safetensors")
    assert load_weights(net, file)
    assert torch.equal(net(images), trained(images))


def test_two_sets_of_weights_must_be_told_apart():
    first, second, net = network(), network(), network()
    torch.save({"state_dict": first.state_dict(), "state_dict_ema": second.state_dict()}, "both.pt")
    with pytest.raises(InputError, match=r"both.pt:state_dict or both.pt:state_dict_ema"):
        load_weights(net, "both.pt")
    for key, source in (("state_dict", first), ("state_dict_ema", second)):
        load_weights(net, f"both.pt:{key}")
        assert torch.equal(net[3].weight, source[3].weight)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: nn.Sequential(*network(), nn.Linear(10, 10)).state_dict(), r"left over \(2, such as 4.weight\)"),
        (lambda: network()[:2].state_dict(), r"missing \(2, such as 3.weight\)"),
        (lambda: network().state_dict() | {"0.weight": torch.ones(4, 3, 7, 7)}, "of another shape"),
        (network, "state_dict"),
        (lambda: {"model": network().state_dict(), "hook": Trap()}, "without running code"),
    ],
)
def test_weights_that_do_not_fit_are_one_line(content, words):
    torch.save(content(), "other.pt")
    with pytest.raises(InputError, match=words) as refusal:
        load_weights(network(), "other.pt")
    assert not Path("sprung").exists()
    assert len(str(refusal.value)) < 300
    assert "\n" not in str(refusal.value)


def test_a_torchvision_model_is_prepared_as_torchvision_would(monkeypatch):
    trained, weights = torchvision.models.squeezenet1_1().eval(), torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: trained.state_dict())
    photo = torchvision.transforms.functional.to_pil_image(torch.rand(3, 300, 411))
    photo.save("photo.png")
    found = open_model("torchvision:squeezenet1_1")
    ours = found.module(squall.data.read_image("photo.png", found.resize)[None] / 255)
    torch.testing.assert_close(ours, trained(weights.transforms()(photo)[None]))
    assert found.classes[1].startswith("goldfish")

    torch.save(torchvision.models.squeezenet1_1(num_classes=3).state_dict(), "tuned.pth")
    tuned = open_model("torchvision:squeezenet1_1", weights="tuned.pth", mean=0.5, std=0.5, size=32)
    assert (tuned.classes, tuned.module(torch.rand(1, 3, 32, 32)).shape) == (None, (1, 3))
    assert tuned.module[0].mean.flatten().tolist() == [0.5]
    with pytest.raises(InputError, match="did you mean resnet18"):
        open_model("torchvision:resnet-18")


Pair = namedtuple("Pair", ["logits", "aux"])
OUTPUTS = {
    "logits and features": lambda z, x: (z, x.flatten(1)),
    "features and logits": lambda z, x: [x.flatten(1), z, x],
    "a dict": lambda z, x: {"features": x.flatten(1), "out": z},
    "a named tuple": lambda z, x: Pair(z, -z),
    "an object": lambda z, x: SimpleNamespace(logits=z),
    "a column": lambda z, x: z.diff(),
    "a squeezed column": lambda z, x: z.diff().squeeze(),
    "a probability": lambda z, x: z.diff().sigmoid(),
}


@pytest.mark.parametrize("form", OUTPUTS)
def test_any_form_of_output_is_audited_alike(form):
    net, images, labels = linear(count=17)
    model = Wrapped(lambda x: OUTPUTS[form](net(x), x), net)
    for defended in (model, squall.Ensemble(model, 1)):
        result = squall.audit(defended, images, labels, threat=THREAT, effort="quick", check=False)
        assert (result.clean.value, result.robust.value) == (1, exact_accuracy(net, images, labels, THREAT))


def test_an_output_that_could_be_read_in_two_ways_is_refused():
    net, images, labels = linear()
    with pytest.raises(InputError, match="no one part is the logits"):
        squall.score(Wrapped(lambda x: (net(x), net(x).repeat(1, 2)), net), images, labels)


def test_a_model_with_a_single_logit_trains():
    _, images, labels = linear(count=256)
    with squall.seeded(0):
        net = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(30), nn.Linear(30, 1))
    settings = {"objective": "clean", "epochs": 8, "batch_size": 32, "shift": 0, "flip": False, "validation": 0}
    assert squall.score(squall.train(net, (images, labels), **settings), images, labels).value > 0.9


@pytest.mark.parametrize("disguise", [lambda z: z, lambda z: (50 * z).softmax(1) + 1e-3 * z.detach()])
def test_a_restricted_audit_is_that_of_the_model_with_just_those_classes(disguise, tmp_path):
    net, images, _ = linear(6, count=32)
    few, kept = linear(3)[0], torch.tensor([1, 3, 4])
    few[1].load_state_dict({key: value[kept] for key, value in net[1].state_dict().items()})
    places, model = few(images).argmax(1), Wrapped(lambda x: disguise(net(x)), net)
    result = squall.audit(model, images, kept[places], threat=THREAT, restrict=True, out=tmp_path / "run")
    assert (result.clean.value, result.robust.value) == (1, exact_accuracy(few, images, places, THREAT))
    assert (
        squall.score(model, images, kept[places], restrict=True).value
        == 1
        > squall.score(model, images, kept[places]).value
    )
    assert "restricted to 3 of the 6 classes" in (tmp_path / "run/report.html").read_text()


def class_folders(names=("b", "a10", "a2")):
    for row in range(9):
        (folder := Path("data", names[row % 3])).mkdir(parents=True, exist_ok=True)
        torchvision.utils.save_image(torch.full((3, 8, 8), row / 9), folder / f"{row}.png")
    return torchvision.datasets.ImageFolder("data", torchvision.transforms.ToTensor())


def test_an_image_folder_lends_its_names_and_alphabetical_is_its_order():
    folder = class_folders()
    loader = DataLoader(Subset(folder, [7, 0]), batch_size=1)
    rows = squall.audit(network(3), loader, threat=THREAT, effort="quick", check=False).to_arrow()
    assert (rows["name"].to_pylist(), rows["class"].to_pylist()) == (["b/3.png", "a10/1.png"], ["b", "a10"])
    assert squall.data.open_data("data", classes="alphabetical").mapping == folder.class_to_idx


def test_alphabetical_needs_a_class_for_every_output(squall_command):
    class_folders()
    torch.export.save(torch.export.export(network(4), (torch.rand(2, 3, 8, 8),)), "net.pt2")
    status, _, err = squall_command(
        "audit", "net.pt2", "data", "--classes", "alphabetical", "--eps", "0.1", "--out", "run"
    )
    assert (status, "3 classes, and the model has 4 outputs" in err) == (2, True)

    Path("names.txt").write_text("a2\nb\nother\na10\n")
    command = "audit net.pt2 data --classes names.txt --restrict --limit 1 --mean 0.5 --std 0.25 --eps 0.1 --out run"
    status, out, _ = squall_command(*command.split(), "--effort", "quick")
    assert (status, squall.Result.load("run").settings["restrict"]) == (0, [0, 1, 3])
    assert "cropped to 8 x 8, and normalised with mean 0.5 and std 0.25" in out


def test_a_file_exported_for_one_batch_size_takes_any():
    net, images = network(), torch.rand(7, 3, 8, 8)
    torch.export.save(torch.export.export(net, (images[:3].clone(),)), "net.pt2")
    torch.testing.assert_close(open_model("net.pt2").module.eval()(images), net(images))


def test_torchvisions_downloads_are_data(monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 3072), np.uint8)
    (raw := Path("root/MNIST/raw")).mkdir(parents=True)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 2, 28, 28) + pixels.tobytes()[:1568])
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 2) + bytes([7, len(part)]))
    for place in ("root", "root/MNIST", raw):
        digits = squall.data.open_data(place)
        assert (digits.labels.tolist(), digits.read([0]).numpy().tobytes()) == ([7, 4], pixels.tobytes()[:784])

    (cifar := Path("root/cifar-10-batches-py")).mkdir()
    (cifar / "test_batch").write_bytes(pickle.dumps({"data": pixels, "labels": [0, 1, 1, 0]}))
    (cifar / "batches.meta").write_bytes(pickle.dumps({"label_names": ["airplane", "automobile"]}))
    with pytest.raises(InputError, match="several data sets"):
        squall.data.open_data("root")
    with pytest.raises(InputError, match="not a whole copy of CIFAR10"):  # so these pickles are not opened
        squall.data.open_data(cifar)
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    found = squall.data.open_data(cifar, classes=["automobile", "airplane"])
    assert (found.labels.tolist(), found.read([1]).numpy().tobytes()) == ([1, 0, 0, 1], pixels[1].tobytes())


def test_a_run_on_the_users_network_names_no_code_and_asks_for_it(squall_command):
    class_folders()
    Path("secret_net.py").write_text("from torch import nn\nnet = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))")
    command = "train clean-resnet20 --net secret_net.py:net --data data --epochs 1 --set validation=0 --out run"
    assert squall_command(*command.split())[0] == squall_command(*command.split())[0] == 0
    assert not any(b"secret_net" in file.read_bytes() for file in Path("run").iterdir())
    status, _, err = squall_command("predict", "run", "data")
    assert (status, "--net" in err) == (2, True)
    lines = squall_command("predict", "run", "data", "--net", "secret_net.py:net")[1].splitlines()
    assert len(lines) == 9
    assert {line.split("\t")[1] for line in lines} <= {"b", "a10", "a2"}


@pytest.mark.parametrize("watched", [False, True])
def test_python_shows_progress_only_to_a_watcher(watched, monkeypatch, capsys):
    monkeypatch.setattr(progress.sys.stderr, "isatty", lambda: watched)
    net, images, labels = linear(count=8)
    squall.audit(net, images, labels, threat=THREAT, effort="quick", check=False)
    squall.train(net, (images, labels), objective="clean", epochs=1, validation=0)
    out, err = capsys.readouterr()
    assert ["Auditing" in err, "Training" in err, "Epoch 1/1" in out] == [watched] * 3


def test_the_version(squall_command):
    assert squall_command("--version")[:2] == (0, f"squall {squall.__version__}\n")
