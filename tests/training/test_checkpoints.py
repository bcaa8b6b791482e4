import json
from pathlib import Path

import pytest
import torch
from torch import nn

import squall
from squall.runtime.seeding import seeded


@pytest.fixture
def run(few, quick, tmp_path, no_curves):
    settings = quick | {"epochs": 1, "net": "wrn-10-1", "barrage": (0, 2), "exclude": ["denoise", "zoom"]}
    return squall.train(None, few, "cni-wa-resnet20", limit=32, out=tmp_path, **settings), tmp_path


def test_a_loaded_model_is_the_trained_one_and_stays_unpredictable(run, few):
    trained, folder = run
    state = torch.get_rng_state()
    loaded = squall.load(str(folder))
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(layer.training for layer in loaded.modules())
    assert loaded[0].k == 2  # the top of the range that it was trained on
    with seeded(1):
        expected = trained(few[0])
    with seeded(1):
        assert torch.equal(loaded(few[0]), expected)
    assert not torch.equal(squall.load(folder)(few[0]), squall.load(folder)(few[0]))


def test_damaged_and_foreign_checkpoints_are_refused(run):
    folder = run[1]
    config = json.loads((folder / "config.json").read_text())
    assert config["format"] == 1
    with pytest.raises(squall.InputError, match="give the folder"):
        squall.load(folder / "model.safetensors")
    torch.save({}, folder / "model.safetensors")
    with pytest.raises(squall.InputError, match="no pickles"):
        squall.load(folder)
    del config["model"]["barrage"]
    for change, message in [({"format": 2}, "upgrade Squall"), ({}, "model.barrage")]:
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(squall.InputError, match=message):
            squall.load(folder)


def test_a_module_of_ones_own_is_given_again_to_load(net, few, quick, tmp_path, no_curves, same_weights):
    trained = squall.train(net, few, "pni-w-resnet20", out=tmp_path, **quick)
    assert same_weights(squall.load(tmp_path, net), trained) and not same_weights(net, trained.net)
    with pytest.raises(squall.InputError, match=r"net=YourNet\(\)"):
        squall.load(tmp_path)
    with pytest.raises(squall.InputError, match="another network"):
        squall.load(tmp_path, nn.Linear(64, 10))


def test_the_kept_checkpoint_of_format_1_opens():
    model = squall.load(Path(__file__).parents[2] / "benchmarks" / "weights" / "cni-w-resnet20")
    assert len(model.noises()) == 20
    assert model(torch.rand(2, 3, 32, 32)).shape == (2, 10)
