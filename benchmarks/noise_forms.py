"""Squall's form of coloured weight noise beside that of the CNI authors' code, on held-out training images.

    python benchmarks/noise_forms.py CIFAR10

Each form trains ResNet-20 from the same weights for 8 epochs, with the half-and-half loss and a 2-step attack. The
rule, fixed beforehand: the better form has more accuracy under the audit, less whatever clean accuracy it has lost.
"""

import argparse
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from harness import kept_rows, publish
from published import attacked, figures
from torch import Tensor, nn

import squall
from squall.data import open_data
from squall.defenses.noise import GAIN, Noisy, weight_names
from squall.nets.resnet import ResNet
from squall.runtime.processes import pick_device
from squall.training.loader import split
from squall.training.recipe import read_recipe

NAME, IMAGES, RANK = "noise-forms", 1000, 5
RECIPE = read_recipe("pgd-resnet20-short", objective="half", steps=2, epochs=8, validation_steps=0, select="last")
AUTHORS_OPTIMISER = {"batch_size": 256, "lr": 0.1, "clip": 0.05}


class AuthorsNoise(nn.Module):
    """Covariance diag(s|d|) + VVᵀ, where s is the weights' deviation. V is stored over `gain`, which slows it."""

    def __init__(self, weight: Tensor, gain: float) -> None:
        super().__init__()
        self.gain, self.last_spread = gain, float(weight.detach().std())
        self.diagonal = nn.Parameter(torch.full((weight.numel(),), 0.0625))
        self.factor = nn.Parameter(torch.full((RANK, weight.numel()), 0.01 / gain))

    def forward(self, weights: Tensor) -> Tensor:
        white = (weights.std() * self.diagonal).abs().sqrt() * torch.randn_like(self.diagonal)
        coloured = (torch.randn_like(self.factor[:, :1]) * self.gain * self.factor).sum(0)
        return weights + (white + coloured).view_as(weights)

    def size(self) -> float:
        variance = self.last_spread * self.diagonal.abs() + (self.gain * self.factor).square().sum(0)
        return float(variance.detach().mean().sqrt()) / self.last_spread


def with_authors_noise(net: nn.Module, gain: float) -> Noisy:
    """Only the convolutions are coloured. The last layer has white noise, as in PNI."""
    noisy = squall.inject_noise(net, rank=0)
    for index, name in enumerate(weight_names(net)):
        if (weight := net.get_parameter(name)).ndim == 4:
            noisy.weights[index] = AuthorsNoise(weight, gain)
    return noisy


def with_own_noise(net: nn.Module, gain: float) -> Noisy:
    """It reads its gain from the module, where `results` sets it."""
    return squall.inject_noise(net, RANK)


# How to add the noise, V's gain, and changes to the recipe.
FORMS = {
    "Squall's": (with_own_noise, GAIN, {}),
    "Squall's, V 4 times as fast": (with_own_noise, 2 * GAIN, {}),
    "The authors' noise, V slowed": (with_authors_noise, GAIN, {}),
    "The authors' noise, V clipped": (with_authors_noise, 1, AUTHORS_OPTIMISER),
    "No noise": (lambda net, gain: net, GAIN, {}),
}


@cache
def results(cifar: str, form: str) -> dict[str, squall.Result]:
    data, folder = open_data(cifar, "train"), Path("runs", NAME, form)
    held_out = data.subset(split(len(data), RECIPE.validation, None, seed=0)[1]).sample(IMAGES)
    defend, gain, settings = FORMS[form]
    # Every form draws with torch alone, so on a GPU its step can be one CUDA graph.
    with (
        patch("squall.defenses.noise.GAIN", gain),
        patch("squall.training.learner.repeats_its_kernels", lambda *_: True),
    ):
        with squall.seeded(0):
            model = defend(ResNet(20), gain)
        model = squall.train(model, data, RECIPE, out=folder / "model", **settings)
        return attacked(model.to(pick_device(None)), held_out, folder)


def measure(cifar: str, form: str) -> dict[str, Any]:
    return {"form": form} | figures(results(cifar, form), results(cifar, next(iter(FORMS))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar")
    given = parser.parse_args()
    publish(NAME, kept_rows(NAME, FORMS, lambda form: measure(given.cifar, form)))
