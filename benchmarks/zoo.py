"""False defences of different kinds around one undefended network, each with the attack that an expert would write.

`ZOO[name](net)` gives the defended model, and a function whose gradient that expert would follow.
"""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from torch import Tensor, nn

Function = Callable[[Tensor], Tensor]
Defence = Callable[[nn.Sequential], tuple[nn.Module, Function]]


def same(x: Tensor) -> Tensor:
    return x


class Around(nn.Module):
    def __init__(self, net: nn.Sequential, before: Function = same, after: Function = same) -> None:
        super().__init__()
        self.net, self.before, self.after = net, before, after
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.after(self.net(self.before(images)))


def in_front(step: Function, smooth: Function = same) -> Defence:
    """The expert keeps the step's value and gives it the gradient of `smooth`."""

    def build(net: nn.Sequential) -> tuple[nn.Module, Function]:
        return Around(net, step), lambda x: net(step(x.detach()).detach() + smooth(x) - smooth(x).detach())

    return build


def behind(step: Function) -> Defence:
    """The expert ignores the step."""
    return lambda net: (Around(net, after=step), net)


class Step(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def with_activation(net: nn.Sequential, activation: Function) -> nn.Module:
    return nn.Sequential(*(Step(activation) if isinstance(layer, nn.ReLU) else layer for layer in net)).eval()


def jpeg(images: Tensor) -> Tensor:
    def one(pixels: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        Image.fromarray(pixels.squeeze()).save(file, "jpeg", quality=75)
        return np.asarray(Image.open(file)).reshape(pixels.shape)

    pixels = (images.detach() * 255).round().byte().permute(0, 2, 3, 1).numpy()
    return torch.from_numpy(np.stack([one(image) for image in pixels])).permute(0, 3, 1, 2) / 255


def numpy_median(images: Tensor) -> Tensor:
    return torch.from_numpy(ndimage.median_filter(images.numpy(), (1, 1, 3, 3), mode="nearest"))


def torch_median(images: Tensor) -> Tensor:
    return F.pad(images, (1, 1, 1, 1), "replicate").unfold(2, 3, 1).unfold(3, 3, 1).flatten(4).median(4).values


def thermometer(images: Tensor) -> Tensor:
    return (images[..., None] > (torch.arange(16) + 0.5) / 16).float().mean(-1)


def staircase(images: Tensor) -> Tensor:
    """Rounding made of steep sigmoids, which has a gradient, though none of any use."""
    return torch.sigmoid(2000 * (images[..., None] - (torch.arange(16) + 0.5) / 16)).mean(-1)


def ripple(images: Tensor) -> Tensor:
    return images + 0.004 * torch.sin(4000 * images)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context: object, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(context: object, gradient: Tensor) -> Tensor:
        return -gradient


def noisy_rounding(images: Tensor) -> Tensor:
    return ((images + 0.02 * torch.randn_like(images)).clamp(0, 1) * 31).round() / 31


def sawtooth(logits: Tensor) -> Tensor:
    """Keeps the answer, but within each unit of margin makes its score fall as the true one rises."""
    top = logits.topk(2).values
    margin = top[:, :1] - top[:, 1:]
    return logits + F.one_hot(logits.argmax(1), logits.shape[1]) * (2 * margin.floor() + 1 - 2 * margin)


def quantized_activations(net: nn.Sequential) -> tuple[nn.Module, Function]:
    def rounded(x: Tensor) -> Tensor:
        return (x.relu() * 4).round() / 4

    return with_activation(net, rounded), with_activation(net, lambda x: x.relu() + (rounded(x) - x.relu()).detach())


def winners_take_all(net: nn.Sequential) -> tuple[nn.Module, Function]:
    def largest(x: Tensor) -> Tensor:
        return x * (x >= x.flatten(1).kthvalue(int(0.7 * x[0].numel())).values.view(-1, *[1] * (x.ndim - 1)))

    return with_activation(net, largest), with_activation(net, lambda x: x.relu() + (largest(x) - x.relu()).detach())


def pruned_activations(net: nn.Sequential) -> tuple[nn.Module, Function]:
    def prune(x: Tensor) -> Tensor:
        x = x.relu()
        kept = 1 - torch.exp(-2 * x / x.flatten(1).mean(1).view(-1, *[1] * (x.ndim - 1)))
        return x * (torch.rand_like(x) < kept) / kept.clamp_min(1e-3)

    return with_activation(net, prune), net


def hard_vote(net: nn.Sequential) -> tuple[nn.Module, Function]:
    def vote(images: Tensor) -> Tensor:
        answers = [net(images + 0.02 * torch.randn_like(images)) for _ in range(3)]
        return sum(F.one_hot(logits.argmax(1), logits.shape[1]) for logits in answers) / 3

    model = Around(net)
    model.forward = vote
    return model, lambda x: net(x + 0.02 * torch.randn_like(x))


def gradients_off(net: nn.Sequential) -> tuple[nn.Module, Function]:
    model = Around(net)
    model.forward = torch.no_grad()(net.forward)
    return model, net


def sealed(net: nn.Sequential) -> tuple[nn.Module, Function]:
    """The network out of sight, as behind a service. No repair can reach it."""

    def ask(images: Tensor) -> Tensor:
        with ThreadPoolExecutor(1) as server:
            return server.submit(torch.no_grad()(net), images.detach()).result()

    model = Around(net)
    model.forward = ask
    return model, net


ZOO: dict[str, Defence] = {
    "bit depth": in_front(lambda x: (x * 15).round() / 15),
    "uint8 mask": in_front(lambda x: ((x * 255).to(torch.uint8) & 0xF8).float() / 255),
    "JPEG in Pillow": in_front(jpeg),
    "median in SciPy": in_front(numpy_median, torch_median),
    "thermometer": in_front(thermometer),
    "sigmoid staircase": in_front(staircase),
    "ripple": in_front(ripple),
    "reversed gradient": in_front(Reverse.apply),
    "noise, then rounding": in_front(noisy_rounding),
    "scaled logits": behind(lambda logits: 1000 * logits),
    "saturated softmax": behind(lambda logits: (100 * logits).softmax(1)),
    "noisy logits": behind(lambda logits: logits + torch.randn_like(logits)),
    "sawtooth scores": behind(sawtooth),
    "quantized activations": quantized_activations,
    "winners take all": winners_take_all,
    "pruned activations": pruned_activations,
    "hard vote": hard_vote,
    "gradients off": gradients_off,
    "sealed": sealed,
}
