"""Training, saving and using the learned surrogates."""

import copy
import json
import shutil

import pytest
import torch
from torch.utils.data import TensorDataset
from transforms.oracle import photos

from squall import Barrage, InputError
from squall.nets.surrogate import Surrogate
from squall.training.surrogates import train_surrogates

PATCHES = photos(48, 48).unfold(2, 8, 8).unfold(3, 8, 8).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
DATA = TensorDataset(PATCHES, torch.zeros(len(PATCHES)))
QUICK = {"transforms": ["yuv", "fft"], "steps": 2, "batch_size": 4}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("surrogates")
    return folder, train_surrogates(DATA, folder, transforms=["grey_mix"], steps=120, batch_size=8)


def learned(folder):
    return Barrage(1, transforms=["grey_mix"], gradient="learned", surrogates=folder)


def test_the_network_is_the_papers():
    convolutions = [layer for layer in Surrogate(3, 4).modules() if isinstance(layer, torch.nn.Conv2d)]
    shapes = [tuple(layer.weight.shape[:3]) for layer in convolutions]
    assert shapes == [(16, 9, 5), (22, 25, 5), (32, 31, 5), (45, 41, 5), (64, 54, 5), (3, 73, 3)]


def test_a_surrogate_learns_its_transform(trained):
    folder, errors = trained
    assert errors["grey_mix"]["error"] < errors["grey_mix"]["identity_error"] / 2
    assert json.loads((folder / "config.json").read_text())["format"] == 1


def test_brief_training_does_not_spoil_a_transform_that_changes_little(tmp_path):
    errors = train_surrogates(DATA, tmp_path, transforms=["color_precision"], steps=20, batch_size=4)["color_precision"]
    assert errors["error"] < 2 * errors["identity_error"]


def test_learned_keeps_the_value_and_follows_the_network(trained):
    barrage, images = learned(trained[0]).train(), PATCHES[:16].clone().requires_grad_()
    draw, weights = barrage.draw(16, (8, 8)), torch.randn(16, 3, 8, 8)
    results = barrage(images, draw)
    assert torch.equal(results, Barrage(1)(images, draw))
    imitation = barrage.surrogates.nets["grey_mix"](images, draw.params["grey_mix"]["weights"])
    found, wanted = (torch.autograd.grad(output, images, weights)[0] for output in (results, imitation))
    torch.testing.assert_close(found, wanted)
    assert found.abs().sum() > 0


def test_surrogates_stay_out_of_the_models_state(trained):
    state = torch.get_rng_state()
    barrage = copy.deepcopy(learned(trained[0])).train()
    assert not barrage.state_dict() and not barrage.surrogates.nets["grey_mix"].training
    assert torch.equal(torch.get_rng_state(), state)


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path):
    def interrupt(name, errors):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_surrogates(DATA, tmp_path / "resumed", **QUICK, progress=interrupt)
    for name in ("resumed", "whole"):
        train_surrogates(DATA, tmp_path / name, **QUICK)
    assert (tmp_path / "resumed/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
    with pytest.raises(InputError, match="steps was 2 and is now 3"):
        train_surrogates(DATA, tmp_path / "whole", **QUICK | {"steps": 3})


def test_all_transforms_train_on_one_channel_bytes(tmp_path):
    grey = [((image[:1] * 255).byte(), 0) for image in PATCHES]
    with torch.no_grad():
        assert len(train_surrogates(grey, tmp_path, steps=1, batch_size=2)) == 17
    images = PATCHES[:6, :1].clone().requires_grad_()
    Barrage(8, gradient="learned", surrogates=tmp_path)(images).sum().backward()
    assert images.grad.isfinite().all()


def test_mistakes_name_their_cure(trained, tmp_path):
    folder = trained[0]
    with pytest.raises(InputError, match=r"no network for color_precision, jpeg.*exclude them"):
        Barrage(gradient="learned", surrogates=folder)
    with pytest.raises(InputError, match="does not exist"):
        learned(tmp_path)
    with pytest.raises(InputError, match="different shapes"):
        train_surrogates([(PATCHES[0], 0), (PATCHES[0, :, :4], 0)], tmp_path / "mixed")
    with pytest.raises(InputError, match=r"data set of \(image, label\)"):
        train_surrogates(PATCHES, tmp_path / "bare")
    config = shutil.copytree(folder, tmp_path / "edited") / "config.json"
    config.write_text(config.read_text().replace('"grey_mix": 3', '"grey_mix": 4'))
    with pytest.raises(InputError, match="does not match its config for 'grey_mix'"):
        learned(config.parent)
