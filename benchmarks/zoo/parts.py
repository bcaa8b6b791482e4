"""What the zoo's defences are put together from."""

import copy
from collections.abc import Callable

from torch import Tensor, nn

Function = Callable[[Tensor], Tensor]
Defence = Callable[[nn.Module], tuple[nn.Module, Function]]


def same(x: Tensor) -> Tensor:
    return x


def through(value: Tensor, smooth: Tensor) -> Tensor:
    """`value`, with the gradient of `smooth`."""
    return value.detach() + (smooth - smooth.detach())


class Step(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Around(nn.Module):
    def __init__(self, net: nn.Module, before: Function = same, after: Function = same) -> None:
        super().__init__()
        self.net, self.before, self.after = net, before, after
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.after(self.net(self.before(images)))


def in_front(step: Function, smooth: Function = same) -> Defence:
    """The expert keeps the step's value and gives it the gradient of `smooth`."""
    return lambda net: (Around(net, step), lambda x: net(through(step(x.detach()), smooth(x))))


def behind(step: Function) -> Defence:
    """The expert ignores the step."""
    return lambda net: (Around(net, after=step), net)


def with_activation(net: nn.Module, activation: Function) -> nn.Module:
    """A copy of `net` with `activation` after every second BatchNorm. In a ResNet those lie inside the blocks."""
    net = copy.deepcopy(net)
    norms = [name for name, layer in net.named_modules() if isinstance(layer, nn.BatchNorm2d)]
    for name in norms[1::2]:
        step = activation if isinstance(activation, nn.Module) else Step(activation)
        net.set_submodule(name, nn.Sequential(net.get_submodule(name), step))
    return net.eval()
