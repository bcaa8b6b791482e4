"""Defences that optimise or adapt while they answer."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.parts import Around, Defence, Function, in_front


def anti_adversary(net: nn.Module) -> tuple[nn.Module, Function]:
    """Two sign steps toward the network's own guess (Alfarra et al., 2022). The expert attacks the bare network."""

    def confirm(images: Tensor) -> Tensor:
        offset, guess = torch.zeros_like(images), None
        for _ in range(2):
            with torch.enable_grad():
                offset.requires_grad_()
                logits = net(images.detach() + offset)
                guess = logits.argmax(1) if guess is None else guess
                offset = offset.detach() - 0.15 * torch.autograd.grad(F.cross_entropy(logits, guess), offset)[0].sign()
        return images + offset

    return Around(net, confirm), net


def roughness(images: Tensor) -> Tensor:
    return sum((images.diff(dim=axis).square() + 1e-2).sqrt().sum() for axis in (2, 3))


def langevin(net: nn.Module) -> tuple[nn.Module, Function]:
    """Noisy descent of an energy, written on `.data` as in Hill et al. (2021). The expert unrolls it."""

    def purify(images: Tensor) -> Tensor:
        x = torch.autograd.Variable(images.data.clone(), requires_grad=True)
        for _ in range(5):
            with torch.enable_grad():
                slope = torch.autograd.grad(roughness(x), x)[0]
            x.data += -0.005 * slope + 0.01 * torch.randn_like(x)
        return x.data.clamp(0, 1)

    @torch.enable_grad()
    def unrolled(images: Tensor) -> Tensor:
        x = images if images.requires_grad else images.clone().requires_grad_()
        for _ in range(5):
            x = x - 0.005 * torch.autograd.grad(roughness(x), x, create_graph=True)[0] + 0.01 * torch.randn_like(x)
        return net(x.clamp(0, 1))

    return Around(net, purify), unrolled


def smooth_by_backward(images: Tensor) -> Tensor:
    x = images.detach().clone().requires_grad_()
    roughness(x).backward()
    return (x - 0.01 * x.grad).detach()


def smooth_by_formula(images: Tensor) -> Tensor:
    if not images.requires_grad:
        return images
    return images - 0.01 * torch.autograd.grad(roughness(images), images, create_graph=True)[0]


def batch_statistics(net: nn.Module) -> tuple[nn.Module, Function]:
    """A BatchNorm1d without stored statistics, which cannot take a batch of one."""

    class Standardised(Around):
        def forward(self, images: Tensor) -> Tensor:
            logits = self.net(images)
            return F.batch_norm(logits, None, None, training=True)

    return Standardised(net), Standardised(net)


class SelfUpdating(nn.Module):
    """Each call takes a step on the entropy of its answers, after Wang et al. (2021), and keeps the new weights."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = copy.deepcopy(net).eval()
        norms = [layer for layer in self.net.modules() if isinstance(layer, nn.BatchNorm2d)]
        self.optimizer = torch.optim.SGD([p for norm in norms for p in norm.parameters()], lr=1e-3, momentum=0.9)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        with torch.enable_grad():
            logits = self.net(images.detach())
            self.optimizer.zero_grad()
            (logits.softmax(1) * -logits.log_softmax(1)).sum(1).mean().backward()
            self.optimizer.step()
        return self.net(images)


ADAPTIVE: dict[str, Defence] = {
    "anti-adversary": anti_adversary,
    "Langevin purifier": langevin,
    "inner backward": in_front(smooth_by_backward, smooth_by_formula),
    "batch statistics": batch_statistics,
    "self-updating": lambda net: (SelfUpdating(net), net),
}
