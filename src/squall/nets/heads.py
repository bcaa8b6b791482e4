"""Giving a network another number of classes."""

from typing import Any

from torch import nn


def last_layer(net: nn.Module) -> Any:
    return next((layer for layer in reversed(list(net.modules())) if isinstance(layer, nn.Linear | nn.Conv2d)), None)


def resize_layer(layer: Any, outputs: int) -> None:
    """Give a linear layer or a convolution new, random weights for this many outputs."""
    layer.weight = nn.Parameter(layer.weight.new_empty(outputs, *layer.weight.shape[1:]))
    layer.bias = None if layer.bias is None else nn.Parameter(layer.bias.new_empty(outputs))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", outputs)
    layer.reset_parameters()


def replace_head(net: Any, outputs: int) -> None:
    """A new, random head. timm's networks know their own way to one."""
    if hasattr(net, "reset_classifier"):
        net.reset_classifier(outputs)
    else:
        resize_layer(last_layer(net), outputs)
