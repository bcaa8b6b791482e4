"""Networks by name, so that a recipe or a checkpoint can say which one it means."""

import re

from torch import nn

from squall.nets.pretrained import timm_classifier
from squall.nets.resnet import ResNet
from squall.nets.wide import WideResNet

TIMM = "timm:"


def build(name: str, *, classes: int | None, channels: int = 3, width: int = 16, pretrained: bool = False) -> nn.Module:
    """A classifier of images in [0, 1]: "resnet20", "wrn-28-4", "wrn-34-10", other depths of these, or "timm:NAME".

    `width` is that of the first layer of Squall's own networks. Only timm's have `pretrained` weights, and a head of
    their own, which `classes=None` keeps.
    """
    if name.startswith(TIMM):
        return timm_classifier(name.removeprefix(TIMM), pretrained=pretrained, classes=classes).module
    if classes is None:
        raise ValueError(f"net={name!r} has no head of its own to keep; set head='new'")
    if match := re.fullmatch(r"resnet(\d+)", name):
        return ResNet(int(match[1]), classes=classes, channels=channels, width=width)
    if match := re.fullmatch(r"wrn-(\d+)-(\d+)", name):
        return WideResNet(int(match[1]), int(match[2]), classes=classes, channels=channels, width=width)
    raise ValueError(f"net={name!r} is unknown; choose resnet20, wrn-28-4, wrn-34-10, timm:NAME or a run's folder")
