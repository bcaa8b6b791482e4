"""Squall's form of coloured weight noise beside that of the CNI authors' code, on held-out training images.

    python benchmarks/noise_forms.py CIFAR10

Each form trains ResNet-20 from the same weights for 8 epochs, with the half-and-half loss and a 2-step attack. The
rule, fixed beforehand: the better form has more accuracy under the audit, less whatever clean accuracy it has lost.
"""

import argparse
from functools import cache
from pathlib import Path
from typing import Any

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


FORMS = {
    "Squall's": (lambda net: squall.inject_noise(net, RANK), {}),
    "The authors' noise, V slowed": (lambda net: with_authors_noise(net, GAIN), {}),
    "The authors' noise, V clipped": (lambda net: with_authors_noise(net, 1), AUTHORS_OPTIMISER),
    "No noise": (lambda net: net, {}),
}


@cache
def results(cifar: str, form: str) -> dict[str, squall.Result]:
    data, folder = open_data(cifar, "train"), Path("runs", NAME, form)
    held_out = data.subset(split(len(data), RECIPE.validation, None, seed=0)[1]).sample(IMAGES)
    defend, settings = FORMS[form]
    with squall.seeded(0):
        model = defend(ResNet(20))
    model = squall.train(model, data, RECIPE, out=folder / "model", **settings)
    return attacked(model.to(pick_device(None)), held_out, folder)


def measure(cifar: str, form: str) -> dict[str, Any]:
    return {"form": form} | figures(results(cifar, form), results(cifar, next(iter(FORMS))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar")
    parser.add_argument("--first", type=int, default=len(FORMS), help="run only this many of the forms")
    given = parser.parse_args()
    publish(NAME, kept_rows(NAME, list(FORMS)[: given.first], lambda form: measure(given.cifar, form)))
