import pytest
import torch
from torch import nn

import squall
from squall.runtime.seeding import seeded


@pytest.fixture(autouse=True)
def repeatable():
    with seeded(0, "training tests"):
        yield


@pytest.fixture(scope="session")
def digits():
    return squall.data.digits("train")


@pytest.fixture(scope="session")
def few(digits):
    return digits[0][:100], digits[1][:100]


@pytest.fixture
def net():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))


@pytest.fixture
def quick():
    """Settings for a run of a fraction of a second."""
    return {"epochs": 2, "batch_size": 32, "steps": 2, "validation_steps": 2, "width": 4, "device": "cpu"}


@pytest.fixture
def same_weights():
    def compare(first, second):
        first, second = first.state_dict(), second.state_dict()
        return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)

    return compare


@pytest.fixture
def no_curves(monkeypatch):
    """Drawing the page takes longer than a short run."""
    monkeypatch.setattr("squall.training.folder.Folder.draw", lambda *_: None)
