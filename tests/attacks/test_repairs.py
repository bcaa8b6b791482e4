"""Each repair must give the gradient of the differentiable model that the opaque one stands for."""

import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from zoo.masking import Reverse, numpy_median, torch_median
from zoo.parts import Step, through

from squall.attacks.repairs import repaired
from squall.attacks.repairs.fits import imitation
from squall.core.threats import cosines
from squall.runtime.seeding import seeded

with seeded(0):
    FIRST, REST = nn.Conv2d(3, 8, 3), nn.Sequential(nn.Flatten(), nn.Linear(8 * 14 * 14, 4))
    IMAGES = F.interpolate(torch.rand(6, 3, 6, 6), 16, mode="bilinear") * 0.8 + 0.2 * torch.rand(6, 3, 16, 16)
    ORDER, BOOK = torch.randperm(3 * 16 * 16), torch.linspace(0, 1, 9)


def net(x):
    return REST(FIRST(x).relu())


def opaque(step):
    """`step`, out of autograd's sight."""
    return lambda x: torch.from_numpy(step(torch.from_numpy(x.detach().numpy().copy())).numpy().copy())


def turn(x):
    angle = 0.6 * torch.from_numpy(np.random.rand(len(x))).float() - 0.3
    matrices = torch.stack([angle.cos(), -angle.sin(), 0 * angle, angle.sin(), angle.cos(), angle], 1).view(-1, 2, 3)
    return F.grid_sample(x, F.affine_grid(matrices, x.shape, align_corners=False), align_corners=False)


def shuffle(x):
    return x.flatten(1)[:, ORDER].view_as(x)


def blur(x):
    return F.avg_pool2d(F.pad(x, (1,) * 4, "replicate"), 3, 1)


def noisy_turn(x):
    return turn(x) + 0.03 * torch.randn_like(x)


def descend(x):
    point = x.detach().clone()
    point.requires_grad = True
    point.square().sum().backward()
    return (point - 0.1 * point.grad).detach()


def gate(x, temperature):
    return REST(FIRST(x) * (FIRST(x) / temperature).sigmoid())


def shrink(x):
    """A denoiser that is no filter: it damps each cosine term by its own size."""
    terms = torch.fft.fft2(x - 0.5, norm="ortho")
    return 0.5 + torch.fft.ifft2(terms * terms.abs().square() / (terms.abs().square() + 0.01), norm="ortho").real


CASES = {
    "denoiser": (["symmetric"], lambda x: net(opaque(shrink)(x)), lambda x: net(shrink(x))),
    "rounding": (["straight-through"], lambda x: net((x * 255).byte().float() / 255), net),
    "inference mode": (["reattach"], torch.inference_mode()(lambda x: net(x * (torch.ones_like(x) > 0))), net),
    "inner backward": (["reattach"], lambda x: net(descend(x)), net),
    "cut, then a flip": (["bridge"], lambda x: net(opaque(torch.clone)(x).flip(3)), lambda x: net(x.flip(3))),
    "a flip, then a cut": (["bridge"], lambda x: net(opaque(torch.clone)(x.flip(3))), lambda x: net(x.flip(3))),
    "image by image": (["bridge"], lambda x: net(torch.stack([opaque(torch.clone)(each) for each in x])), net),
    "a ReLU in NumPy": (["bridge"], lambda x: REST(opaque(torch.relu)(FIRST(x))), net),
    "a blur": (["bridge"], lambda x: net(opaque(blur)(x)), lambda x: net(blur(x))),
    "a median": (["bridge"], lambda x: net(numpy_median(x.detach())), lambda x: net(torch_median(x))),
    "a false backward pass": (["bridge"], lambda x: REST(Reverse.apply(FIRST(x)).relu()), net),
    "channels swapped": (["identity"], lambda x: net(opaque(lambda x: x.flip(1))(x)), lambda x: net(x.flip(1))),
    "a purifier's own gradient": (["identity"], lambda x: net(descend(x)), lambda x: net(0.8 * x)),
    "a keyed shuffle": (["warp"], lambda x: net(opaque(shuffle)(x)), lambda x: net(shuffle(x))),
    "a random rotation": (["warp"], lambda x: net(opaque(turn)(x)), lambda x: net(turn(x))),
    "the same with noise": (["warp"], lambda x: net(opaque(noisy_turn)(x)), lambda x: net(noisy_turn(x))),
    "a module": (["bypass"], lambda x: REST(Step(opaque(torch.relu))(FIRST(x))), net),
    "a hard gate": (["warm"], lambda x: gate(x, 1e-4), lambda x: gate(x, 0.1)),
    "the same, backward": (["warm-backward"], lambda x: gate(x, 1e-4), lambda x: gate(x, 0.1)),
    "labels alone": (["tap"], lambda x: F.one_hot(net(x).argmax(1), 4).float(), net),
    "copies": (["tap", "one-at-a-time"], lambda x: net(x.repeat(3, 1, 1, 1)).softmax(1).view(3, -1, 4).sum(0), net),
}


def gradient(model):
    points = IMAGES.clone().requires_grad_()
    with seeded(1):
        logits = model(points.clone())
    return torch.autograd.grad(logits[:, 0].sum(), points)[0]


@pytest.mark.parametrize("name", CASES)
def test_a_repair_gives_the_hidden_gradient(name):
    repairs, model, truth = CASES[name]
    assert cosines(gradient(repaired(model, repairs)), gradient(truth)).min() > (0.85 if "noise" in name else 0.9)


@pytest.mark.parametrize("name", CASES)
def test_a_repair_frees_its_tensors_without_the_garbage_collector(name):
    repairs, model, _ = CASES[name]
    call, storages = repaired(model, repairs), []

    def watched(x):
        storages.append(StorageWeakRef(x.untyped_storage()))
        return call(x)

    gc.disable()
    try:
        gradient(watched)
        assert storages[0].expired()
    finally:
        gc.enable()


@pytest.mark.parametrize("step", [blur, torch_median])
def test_a_filter_is_found_from_a_sample_of_a_large_image(step):
    with seeded(0):
        source, weights = torch.rand(1, 3, 200, 185, requires_grad=True), torch.randn(1, 3, 200, 185)
    outputs = imitation(step(source), source), step(source)
    assert cosines(*(torch.autograd.grad(output, source, weights)[0] for output in outputs)) > 0.99


def test_a_code_book_gets_the_slope_of_its_nearest_entries():
    def nearest(x):
        return BOOK[(x[..., None] - BOOK).abs().argmin(-1)]

    found = gradient(repaired(lambda x: net(nearest(x)), ["straight-through"]))
    assert (found.sign() == gradient(lambda x: net(through(nearest(x), x))).sign()).float().mean() > 0.95


def test_a_bridge_does_not_join_noise_to_the_images():
    def model(x):
        noise = torch.from_numpy(np.random.randn(*x.detach().numpy().shape)).float()
        return net(x + noise)

    assert torch.allclose(gradient(repaired(model, ["bridge"])), gradient(model))


def test_the_bridge_is_blind_to_what_fresh_memory_holds():
    seen = []

    def model(x):
        x.detach().numpy()
        for _ in range(20):
            x.detach().clone()  # freed at once, so the next tensor is likely to get its memory
            seen.append(x.new_empty(x.shape) + 0)
        return net(x)

    repaired(model, ["bridge"])(IMAGES.clone().requires_grad_() + 0)
    assert not any(each.requires_grad or each.any() for each in seen)
