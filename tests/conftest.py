import os

import pytest
import torch
from torch import nn

import squall
from squall.cli import main
from squall.data import digits
from squall.runtime.seeding import seeded

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers have the cores between them
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def digit_net():
    """An undefended network on real images."""
    with seeded(0):
        net = nn.Sequential(
            *(nn.Conv2d(1, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU()),
            *(nn.Conv2d(12, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(256, 10)),
        )
    return squall.train(
        net, digits("train"), objective="clean", epochs=6, shift=0, flip=False, validation=0, select="last"
    )


@pytest.fixture(scope="session")
def some_digits():
    images, labels = digits("test")
    return images[:48], labels[:48]


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def squall_command(capsys):
    """Runs the command line, and returns its exit status, standard output and standard error."""

    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        return (stop.value.code, *capsys.readouterr())

    return run
