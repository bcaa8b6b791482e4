"""The network that learns to attack in L2L ("Learning to Defend by Learning to Attack"; Jiang et al.)."""

from itertools import pairwise

import torch
from torch import Tensor, nn


class AttackerBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.BatchNorm2d(inputs, affine=False),
            nn.PReLU(),
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs, affine=False),
            nn.PReLU(),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class Attacker(nn.Module):
    """From images and the loss's gradient at them, both `(N, channels, H, W)`, to a perturbation in [-1, 1]."""

    def __init__(self, channels: int = 3, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(2 * channels, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            *(AttackerBlock(width * inputs, width * outputs) for inputs, outputs in pairwise((1, 2, 4, 2, 1))),
            nn.BatchNorm2d(width),
            nn.Conv2d(width, channels, 3, padding=1),
            nn.Tanh(),
        )

    def forward(self, images: Tensor, gradient: Tensor) -> Tensor:
        largest = gradient.abs().max().clamp_min(torch.finfo(gradient.dtype).tiny)
        return self.layers(torch.cat([images, gradient / largest], dim=1))
