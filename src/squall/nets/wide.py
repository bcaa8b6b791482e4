"""Wide residual networks (Zagoruyko and Komodakis, 2016)."""

from torch import Tensor, nn

from squall.core.errors import InputError
from squall.nets.resnet import ConvNorm, centring, convolution, stages


class WideBlock(nn.Module):
    """A pre-activation block. Where the shape changes, the shortcut is a 1 x 1 convolution of the activated input."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(inputs)
        self.first = ConvNorm(inputs, outputs, stride)
        self.second = convolution(outputs, outputs)
        self.shortcut = None if (inputs, stride) == (outputs, 1) else convolution(inputs, outputs, stride, size=1)

    def forward(self, x: Tensor) -> Tensor:
        active = self.norm(x).relu_()
        return self.second(self.first(active).relu_()) + (x if self.shortcut is None else self.shortcut(active))


class WideResNet(nn.Module):
    """Images `(N, channels, H, W)` in [0, 1] to logits `(N, classes)`. The stages are `widen` times a ResNet's."""

    def __init__(
        self, depth: int = 28, widen: int = 4, *, classes: int = 10, channels: int = 3, width: int = 16
    ) -> None:
        super().__init__()
        if depth < 10 or depth % 6 != 4:
            raise InputError(f"depth={depth} is not that of a WideResNet; use 6n + 4, such as 16, 28 or 34")
        self.normalize = centring(channels)
        self.stem = convolution(channels, width)
        self.blocks = nn.Sequential(*(WideBlock(*sizes) for sizes in stages(width, width * widen, (depth - 4) // 6)))
        self.norm = nn.BatchNorm2d(4 * width * widen)
        self.head = nn.Linear(4 * width * widen, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.stem(self.normalize(images)))).relu_().mean((2, 3)))
