"""Networks by name, so that a recipe or a checkpoint can say which one it means."""

import re

from torch import nn

from squall.nets.pretrained import timm_classifier
from squall.nets.resnet import ResNet
from squall.nets.wide import WideResNet

TIMM = "timm:"


def build(name: str, *, classes: int, channels: int = 3, width: int = 16) -> nn.Module:
    """A classifier of images in [0, 1]: "resnet20", "wrn-28-4", "wrn-34-10", other depths of these, or "timm:NAME".

    Its weights are random. `channels` and `width`, that of the first layer, apply to Squall's own networks.
    """
    if name.startswith(TIMM):
        return timm_classifier(name.removeprefix(TIMM), pretrained=False, classes=classes).module
    if match := re.fullmatch(r"resnet(\d+)", name):
        return ResNet(int(match[1]), classes=classes, channels=channels, width=width)
    if match := re.fullmatch(r"wrn-(\d+)-(\d+)", name):
        return WideResNet(int(match[1]), int(match[2]), classes=classes, channels=channels, width=width)
    raise ValueError(f"net={name!r} is unknown; choose resnet20, wrn-28-4, wrn-34-10, timm:NAME or a run's folder")
