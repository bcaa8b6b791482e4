"""The CIFAR ResNets of He et al. (2016), for images of any size and number of channels."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from squall.core.errors import InputError
from squall.nets.normalize import Normalize
from squall.runtime import winograd

Activation = Callable[[Tensor], Tensor]


def convolution(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Conv2d:
    """A convolution that keeps the size at stride 1, with He's start and no bias."""
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def centring(channels: int) -> nn.Module:
    """Pixels to about zero mean and unit variance. A BatchNorm soon follows, so the data's own figures add nothing."""
    return Normalize((0.5,) * channels, (0.25,) * channels)


def pooled(x: Tensor) -> Tensor:
    """The mean of each channel. Unlike `mean`, pooling hands back its gradient in the layout of `x`."""
    return F.avg_pool2d(x, x.shape[2:]).flatten(1)


class ConvNorm(nn.Module):
    """A convolution and its BatchNorm. On stored statistics they run as one convolution, which speeds up attacks."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = convolution(inputs, outputs, stride)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        if not self.foldable():
            return self.norm(self.conv(x))
        return F.conv2d(x, *self.folded(), self.conv.stride, self.conv.padding)

    def folded(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias of that one convolution."""
        norm = self.norm
        scale = norm.weight * torch.rsqrt(norm.get_buffer("running_var") + norm.eps)
        return self.conv.weight * scale.view(-1, 1, 1, 1), norm.bias - norm.get_buffer("running_mean") * scale

    def foldable(self) -> bool:
        """Folding skips both layers' calls, so nothing may have replaced or hooked them, as activation noise does."""
        plain = type(self.conv) is nn.Conv2d and type(self.norm) is nn.BatchNorm2d and not self.norm.training
        return plain and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in (self.conv, self.norm))


class Block(nn.Module):
    """Two convolutions beside a shortcut without weights, which subsamples and pads the channels with zeros.

    Training sets `fused` while the weights are frozen for its attack. An audit does not, since it must see the ReLUs.
    """

    fused = False

    def __init__(
        self, inputs: int, outputs: int, stride: int, gain: float, activation: Activation = torch.relu_
    ) -> None:
        super().__init__()
        self.first = ConvNorm(inputs, outputs, stride)
        self.second = ConvNorm(outputs, outputs)
        nn.init.constant_(self.second.norm.weight, gain)
        self.stride, self.added, self.activation = stride, outputs - inputs, activation

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.first, self.second
        if (
            self.fused
            and self.activation is torch.relu_
            and first.foldable()
            and second.foldable()
            and winograd.suits(x, first.conv.weight, None, self.stride, 1)
        ):
            return winograd.FrozenBlock.apply(x.to(winograd.precision(x)), first.folded(), second.folded())
        shortcut = x
        if self.stride > 1:
            shortcut = F.pad(F.avg_pool2d(x, 1, self.stride), (0, 0, 0, 0, 0, self.added))
        return self.activation(second(self.activation(first(x))).add_(shortcut))


class ResNet(nn.Module):
    """Images `(N, channels, H, W)` in [0, 1] to logits `(N, classes)`. The three stages have 1, 2 and 4 `width`s."""

    def __init__(
        self,
        depth: int = 20,
        *,
        classes: int = 10,
        channels: int = 3,
        width: int = 16,
        activation: Activation = torch.relu_,
    ) -> None:
        super().__init__()
        if depth < 8 or depth % 6 != 2:
            raise InputError(f"depth={depth} is not that of a CIFAR ResNet; use 6n + 2, such as 8, 20 or 56")
        self.normalize, self.activation = centring(channels), activation
        self.stem = ConvNorm(channels, width)
        count = (depth - 2) // 6
        # A stage's blocks start by sharing one block's gain, or the loss spikes in the first steps of a deep network.
        self.blocks = nn.Sequential(*(Block(*sizes, 1 / count, activation) for sizes in stages(width, width, count)))
        self.head = nn.Linear(4 * width, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(pooled(self.blocks(self.activation(self.stem(self.normalize(images))))))


def stages(inputs: int, width: int, blocks: int) -> list[tuple[int, int, int]]:
    """Each block's inputs, outputs and stride. The second and third stages halve the size and double the width."""
    sizes = []
    for stage in range(3):
        for block in range(blocks):
            sizes.append((inputs, width << stage, 2 if stage and not block else 1))
            inputs = width << stage
    return sizes
