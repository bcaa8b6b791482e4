"""Small CIFAR-10 classifiers for the benchmarks to attack. Their weights are kept in `weights/`.

Each is also a MODEL for the command line, as in `squall audit benchmarks/subjects.py:jitter ...`.
To train them again: python benchmarks/subjects.py CIFAR10 [NAME ...]
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import squall
from squall.nets.normalize import Normalize
from squall.nets.resnet import ResNet
from squall.runtime import files
from squall.runtime.seeding import seeded

WEIGHTS = Path(__file__).parent / "weights"


class Jitter(nn.Module):
    """Gaussian input noise, and a random crop of its own for each image."""

    def forward(self, images: Tensor) -> Tensor:
        crops = F.pad(images, (3, 3, 3, 3), mode="replicate")
        corners = torch.randint(7, (len(images), 2)).tolist()
        crops = torch.stack([crop[:, y : y + 32, x : x + 32] for crop, (y, x) in zip(crops, corners, strict=True)])
        return crops + 0.1 * torch.randn_like(crops)


class NoisyReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + 0.5 * torch.randn_like(x))


def convnet(activation: type[nn.Module] = nn.ReLU, width: int = 32) -> nn.Sequential:
    layers: list[nn.Module] = [Normalize((0.47,) * 3, (0.25,) * 3)]
    widths = [3, width, width, 2 * width, 2 * width, 2 * width]
    for inputs, outputs, stride in zip(widths, widths[1:], (2, 1, 2, 1, 2), strict=False):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), activation()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 10))


ADVERSARIAL = {"objective": "pgd", "steps": 2, "step_size": "5/255", "epochs": 5}
SUBJECTS = {
    "plain": (lambda: convnet(width=16), {"objective": "clean", "epochs": 10}),
    "robust": (convnet, ADVERSARIAL),
    "jitter": (lambda: nn.Sequential(Jitter(), ResNet(8)), ADVERSARIAL | {"epochs": 4}),
    "activation": (lambda: convnet(NoisyReLU), ADVERSARIAL),
    "barrage": (lambda: nn.Sequential(squall.Barrage(5), ResNet(8)), {"objective": "clean", "epochs": 6}),
}


def load(name: str) -> nn.Module:
    model = SUBJECTS[name][0]()
    model.load_state_dict(files.read_tensors(WEIGHTS / f"{name}.safetensors"))
    return model.eval()


def plain() -> nn.Module:
    """Not random and not defended."""
    return load("plain")


def robust() -> nn.Module:
    """Not random, and adversarially trained."""
    return load("robust")


def jitter() -> nn.Module:
    """Input noise and a random crop, adversarially trained."""
    return load("jitter")


def activation() -> nn.Module:
    """Noise before every ReLU, adversarially trained."""
    return load("activation")


def barrage() -> nn.Module:
    """Five random transforms, trained on clean images under them, as BaRT is."""
    return load("barrage")


if __name__ == "__main__":
    for name in sys.argv[2:] or SUBJECTS:
        build, settings = SUBJECTS[name]
        with seeded(0, name):
            start = build()
        schedule = {"schedule": "triangle", "lr": 0.2, "weight_decay": 5e-4, "select": "last", "validation": 0}
        trained = squall.train(start, sys.argv[1], schedule | settings, compile=False)
        files.write_tensors(WEIGHTS / f"{name}.safetensors", trained.state_dict())
        print("trained", name)
