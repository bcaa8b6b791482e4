"""Defences that mask a gradient without moving any pixel: rounding, opaque filters, altered activations and scores."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from torch import Tensor, nn

from zoo.parts import Around, Defence, Function, behind, in_front, through, with_activation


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


def quantized_activations(net: nn.Module) -> tuple[nn.Module, Function]:
    def rounded(x: Tensor) -> Tensor:
        return (x.relu() * 4).round() / 4

    return with_activation(net, rounded), with_activation(net, lambda x: through(rounded(x), x.relu()))


def winners_take_all(net: nn.Module) -> tuple[nn.Module, Function]:
    def largest(x: Tensor) -> Tensor:
        return x * (x >= x.flatten(1).kthvalue(int(0.7 * x[0].numel())).values.view(-1, *[1] * (x.ndim - 1)))

    return with_activation(net, largest), with_activation(net, lambda x: through(largest(x), x.relu()))


def pruned_activations(net: nn.Module) -> tuple[nn.Module, Function]:
    def prune(x: Tensor) -> Tensor:
        x = x.relu()
        kept = 1 - torch.exp(-2 * x / x.flatten(1).mean(1).view(-1, *[1] * (x.ndim - 1)))
        return x * (torch.rand_like(x) < kept) / kept.clamp_min(1e-3)

    return with_activation(net, prune), net


def random_gates(net: nn.Module) -> tuple[nn.Module, Function]:
    """Each unit is switched by a Gumbel-softmax that is nearly hard, after Panousis et al. (2021)."""

    def gated(temperature: float) -> Function:
        def activation(x: Tensor) -> Tensor:
            scores = torch.stack([8 * x, torch.zeros_like(x)], -1)
            gumbel = -torch.rand_like(scores).clamp_min(1e-9).log().neg().clamp_min(1e-9).log()
            return x * ((scores + gumbel) / temperature).softmax(-1)[..., 0]

        return activation

    return with_activation(net, gated(0.01)), with_activation(net, gated(0.5))


class NumpyBlock(nn.Module):
    """A layer with a weight of its own, whose activation is computed in NumPy."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * torch.from_numpy(np.round(np.maximum(x.detach().numpy(), 0), 1))


def numpy_in_the_middle(net: nn.Module) -> tuple[nn.Module, Function]:
    block = NumpyBlock()
    return with_activation(net, block), with_activation(net, lambda x: through(block(x), x.relu()))


def hidden_on_some(images: Tensor) -> Tensor:
    """No gradient for about three images in ten, chosen by their colour."""
    chosen = torch.frac(7 * images.detach()[:, :1].mean((1, 2, 3), keepdim=True)) < 0.3
    return torch.where(chosen, images.detach(), images)


def replayed_by_row(net: nn.Module) -> tuple[nn.Module, Function]:
    """Each row of a batch meets the same noise on every call, and some images have no gradient."""

    def noise(images: Tensor) -> Tensor:
        return 0.02 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))

    return Around(net, lambda x: hidden_on_some(x) + noise(x)), lambda x: net(x + noise(x))


def vote_counts(net: nn.Module) -> tuple[nn.Module, Function]:
    """Counts as randomized smoothing's code makes them: an image at a time, in NumPy."""

    @torch.no_grad()
    def counts(images: Tensor) -> Tensor:
        found = []
        for image in images:
            logits = net(image + 0.03 * torch.randn(5, *image.shape))
            found.append(np.bincount(logits.argmax(1).numpy(), minlength=logits.shape[1]))
        return torch.tensor(np.stack(found)).float()

    model = Around(net)
    model.forward = counts
    return model, lambda x: net(x + 0.03 * torch.randn_like(x))


def opaque_member(net: nn.Module) -> tuple[nn.Module, Function]:
    """The mean of two members, one of which sees the mirrored image and answers through NumPy."""

    def both(images: Tensor) -> Tensor:
        mirrored = torch.from_numpy(images.detach().numpy()[..., ::-1].copy())
        return (net(images) + torch.from_numpy(net(mirrored).detach().numpy())) / 2

    model = Around(net)
    model.forward = both
    return model, lambda x: (net(x) + net(x.flip(3))) / 2


def hard_vote(net: nn.Module) -> tuple[nn.Module, Function]:
    def vote(images: Tensor) -> Tensor:
        answers = [net(images + 0.02 * torch.randn_like(images)) for _ in range(3)]
        return sum(F.one_hot(logits.argmax(1), logits.shape[1]) for logits in answers) / 3

    model = Around(net)
    model.forward = vote
    return model, lambda x: net(x + 0.02 * torch.randn_like(x))


def gradients_off(net: nn.Module) -> tuple[nn.Module, Function]:
    model = Around(net)
    model.forward = torch.no_grad()(net.forward)
    return model, net


def sealed(net: nn.Module) -> tuple[nn.Module, Function]:
    """The network out of sight, as behind a service. No repair can reach it."""

    def ask(images: Tensor) -> Tensor:
        with ThreadPoolExecutor(1) as server:
            return server.submit(torch.no_grad()(net), images.detach()).result()

    model = Around(net)
    model.forward = ask
    return model, net


MASKING: dict[str, Defence] = {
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
    "random gates": random_gates,
    "NumPy in the middle": numpy_in_the_middle,
    "hidden on some images": in_front(hidden_on_some),
    "replayed by row": replayed_by_row,
    "hard vote": hard_vote,
    "vote counts": vote_counts,
    "opaque member": opaque_member,
    "gradients off": gradients_off,
    "sealed": sealed,
}
