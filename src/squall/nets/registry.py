"""Networks by name, so that a recipe or a checkpoint can say which one it means."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from squall.core.errors import InputError
from squall.core.validation import at_most
from squall.nets.heads import replace_head
from squall.nets.pretrained import Classifier, timm_classifier, torchvision_classifier
from squall.nets.resnet import ResNet
from squall.nets.wide import WideResNet

LIBRARIES = ("timm:", "torchvision:")
# About the weights that a network may have. WideResNet-70-16, the largest in common use, has a quarter of them.
MOST_WEIGHTS = 10**9
# The deepest ResNet of its paper.
MOST_DEPTH = 1202


def build(name: str, *, classes: int, channels: int = 3, width: int = 16) -> nn.Module:
    """A classifier of images in [0, 1]: "resnet20", "resnet20-silu", "wrn-28-4", other depths, or a library's.

    Its weights are random. `channels` and `width`, that of the first layer, apply to Squall's own networks.
    """
    if name.startswith(LIBRARIES):
        module: Any = from_library(name, pretrained=False, any_head=True).module
        replace_head(module[1], classes)
        return module
    if match := re.fullmatch(r"resnet(\d+)(-silu)?", name):
        check_size(int(match[1]), width)
        activation = F.silu if match[2] else torch.relu_
        return ResNet(int(match[1]), classes=classes, channels=channels, width=width, activation=activation)
    if match := re.fullmatch(r"wrn-(\d+)-(\d+)", name):
        check_size(int(match[1]), width * int(match[2]))
        return WideResNet(int(match[1]), int(match[2]), classes=classes, channels=channels, width=width)
    raise InputError(
        f"net={name!r} is unknown; choose resnet20, wrn-28-4, wrn-34-10, timm:NAME, torchvision:NAME or a run"
    )


def from_library(spec: str, pretrained: bool, any_head: bool) -> Classifier:
    """`timm:NAME` or `torchvision:NAME`, behind its normalisation."""
    library, _, name = spec.partition(":")
    if library == "timm":
        return timm_classifier(name, pretrained=pretrained, any_head=any_head)
    return torchvision_classifier(name, pretrained=pretrained)


def check_size(depth: int, width: int) -> None:
    """Three stages of 3 x 3 convolutions, at 1, 2 and 4 times `width`, average 63 `width` squared weights a layer."""
    at_most(MOST_DEPTH, depth=depth)
    if (weights := 63 * depth * width**2) > MOST_WEIGHTS:
        raise InputError(
            f"a network of depth {depth} and width {width} has about {weights:.1e} weights, over the limit of "
            f"{MOST_WEIGHTS:.0e}; choose a smaller width or depth"
        )
