"""What each of the attack's tuning numbers is worth: the accuracy that is left when it is switched off.

python benchmarks/ablation.py CIFAR10

It uses training images, so the other benchmarks report on none of them.
`one-step` is trained here, on enlarged digits with one-step attacks, which leaves many local optima.
"""

import sys
from contextlib import ExitStack
from functools import cache
from unittest import mock

import subjects
import torch
import torch.nn.functional as F
from harness import kept_rows, publish
from torch import nn

import squall
from squall.runtime.seeding import seeded

IMAGES, FIRST_IMAGE = 256, 45_000
GUST, OPTIMA = "squall.attacks.gust.", "squall.evaluation.stages.local_optima."
CHANGES = {
    "nothing": {},
    "nothing, another seed": {},
    "no target classes": {GUST + "MOST_TARGET_CLASSES": 0},
    "no growing momentum": {GUST + "MEMORY": 1e9},
    "a hard maximum": {GUST + "COOLING": 1e3, GUST + "TEMPERATURE": 0},
    "no cooling": {GUST + "COOLING": 1},
    "all draws count alike": {GUST + "WEIGHT_WIDTH": 1e4},
    "no compression": {GUST + "LOW_COHERENCE": 0},
    "no image out of reach": {GUST + "HEADROOM": 1e9},
    "plain ReLUs": {OPTIMA + "NARROW": 1e-6, OPTIMA + "WIDE": 1e-6},
    "no steps on the true gradient": {OPTIMA + "FINAL_STEPS": 1},
}


def enlarged_digits(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = squall.data.digits(split)
    return (4 * F.pad(F.interpolate(images, 22, mode="bicubic"), (3,) * 4) - 1.3).clamp(0, 1), labels


@cache
def problems() -> dict[str, tuple[nn.Module, torch.Tensor, torch.Tensor, float]]:
    data = squall.data.open_data(sys.argv[1], "train").subset(range(FIRST_IMAGE, FIRST_IMAGE + IMAGES))
    found = {
        name: (subjects.load(name), data.load(range(IMAGES)), data.labels, 8 / 255)
        for name in ("robust", "jitter", "activation", "barrage")
    }
    with seeded(0):
        layers = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()
        net = nn.Sequential(*layers, nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10))
    recipe = {"objective": "fast", "eps": 0.25, "optimizer": "adamw", "lr": 2e-3, "schedule": "triangle", "epochs": 100}
    net = squall.train(net, enlarged_digits("train"), recipe, batch_size=64, shift=0.07, flip=False, validation=0)
    return found | {"one-step": (net, *enlarged_digits("test"), 0.2)}


def measure(change: str) -> dict:
    row: dict = {"change": change}
    with ExitStack() as stack:
        for name, value in CHANGES[change].items():
            stack.enter_context(mock.patch(name, value))
        for name, (model, images, labels, eps) in problems().items():
            result = squall.audit(
                model, images, labels, threat=squall.Linf(eps), seed=int("seed" in change), check=False
            )
            row[name] = squall.score(model, result.adversarial, labels, draws=64, seed=1).value
            row[f"{name} passes"] = round(sum(attack.passes for attack in result.attacks) / len(images))
    return row


if __name__ == "__main__":
    publish("ablation", kept_rows("ablation", CHANGES, measure))
