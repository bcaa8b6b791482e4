import copy

import pytest
import torch
from torch import nn

import squall
from squall.defenses.noise import GAIN
from squall.runtime.seeding import seeded


@pytest.fixture(autouse=True)
def repeatable():
    with seeded(0, "noise tests"):
        yield


def small_net():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(144, 3))


def shape_noise(noisy):
    """Give the only noise an uneven diagonal and a large V, and return them."""
    (noise,) = noisy.noises().values()
    with torch.no_grad():
        noise.diagonal.uniform_(0.5, 2)
        noise.factor.normal_(0, 0.3 / GAIN)
    return noise.diagonal.detach(), GAIN * noise.factor.detach().T


@torch.no_grad()
def test_weight_noise_has_covariance_diagonal_plus_low_rank():
    layer = nn.Linear(3, 2, bias=False)
    noisy = squall.inject_noise(layer, rank=2)
    diagonal, v = shape_noise(noisy)
    draws = torch.stack([(noisy(torch.eye(3)).T - layer.weight).flatten() for _ in range(6000)])
    expected = torch.diag((diagonal * layer.weight.std(correction=0)) ** 2) + v @ v.T
    assert (draws.T.cov() - expected).norm() < 0.06 * expected.norm()
    assert draws.mean(0).abs().max() < 0.05


@torch.no_grad()
def test_activation_noise_has_that_covariance_across_the_images_of_one_call():
    layer, image = nn.Conv2d(1, 2, 2), torch.rand(1, 1, 3, 3)
    noisy = squall.inject_noise(layer, rank=2, into="activations", example=image)
    diagonal, v = shape_noise(noisy)
    draws = (noisy(image.expand(50_000, -1, -1, -1)) - layer(image)).flatten(1)
    expected = torch.diag((diagonal * layer(image).std(correction=0)) ** 2) + v @ v.T
    assert (draws.T.cov() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("into", ["weights", "activations", "both"])
def test_noise_is_on_in_eval_mode_is_learned_and_leaves_the_original_alone(into):
    net, images = small_net().eval(), torch.rand(1, 1, 8, 8).repeat(2, 1, 1, 1)
    before = net(images)
    noisy = squall.inject_noise(net, into=into, example=images)
    logits = noisy(images)
    assert not any(layer.training for layer in noisy.modules())
    assert not torch.equal(logits, noisy(images))
    assert torch.allclose(logits[0], logits[1], atol=1e-6) == (into == "weights")
    logits.square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in noisy.parameters())
    assert all(parameter.grad is None for parameter in net.parameters())
    assert torch.equal(net(images), before)
    assert torch.equal(noisy.without_noise()(images), before)


def test_a_deep_copy_has_its_own_noise():
    images = torch.rand(2, 1, 8, 8)
    noisy = squall.inject_noise(small_net(), into="both", example=images)
    noisy(images).sum().backward()
    silent = copy.deepcopy(noisy)
    for noise in silent.noises().values():
        nn.init.zeros_(noise.diagonal), nn.init.zeros_(noise.factor)
    assert torch.equal(silent(images), silent(images))
    assert not torch.equal(noisy(images), noisy(images))


def test_the_start_is_a_quarter_of_the_spread_and_v_has_full_rank():
    layer = nn.Linear(100, 50, bias=False)
    white, per_layer = (squall.inject_noise(layer, rank=0, per_layer=flag) for flag in (False, True))
    noise = (white(torch.eye(100)).T - layer.weight).detach()
    assert noise.std() / layer.weight.detach().std() == pytest.approx(0.25, rel=0.05)
    assert [sum(p.numel() for p in model.parameters()) for model in (white, per_layer)] == [10_000, 5_001]
    coloured = squall.inject_noise(layer).noises()["weight"]
    assert torch.linalg.matrix_rank(coloured.factor) == 5
    assert coloured.size() == pytest.approx((0.25**2 + 0.05**2) ** 0.5, rel=0.01)


def test_the_spread_is_detached():
    noisy = squall.inject_noise(nn.Linear(4, 3, bias=False))
    noisy(torch.ones(1, 4)).sum().backward()
    assert torch.equal(noisy.net.weight.grad, torch.ones(3, 4))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Doubling(4, 4, bias=False), nn.Linear(4, 4, bias=False)
        self.second.weight = self.first.weight

    def forward(self, x):
        return torch.stack([self.first(x) / 2, self.first(x) / 2, self.second(x)], dim=1)


def test_a_shared_weight_gets_one_draw_and_a_subclass_keeps_its_forward():
    net, x = Twice(), torch.rand(2, 4)
    noisy = squall.inject_noise(net)
    once, again, tied = noisy(x).unbind(1)
    assert list(noisy.noises()) == ["first.weight"]
    assert torch.equal(once, again) and torch.equal(once, tied) and not torch.equal(once, net.second(x))


def test_a_layer_that_is_reused_at_two_sizes_gets_a_noise_for_each():
    conv, images = nn.Conv2d(1, 1, 3), torch.rand(2, 1, 8, 8)
    noisy = squall.inject_noise(nn.Sequential(conv, conv), into="activations", example=images)
    assert [noise.shape for noise in noisy.noises().values()] == [(1, 6, 6), (1, 4, 4)]
    assert noisy(images).shape == (2, 1, 4, 4)


class Attending(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=batch_first)
        self.order = (0, 1) if batch_first else (1, 0)

    def forward(self, images):
        return self.layer(images[:, 0].permute(*self.order, 2)).permute(*self.order, 2).mean(1)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(("into", "count"), [("weights", 4), ("activations", 3)])
@torch.no_grad()
def test_every_noise_reaches_the_output_of_attention(batch_first, into, count):
    net, images = Attending(batch_first).eval(), torch.rand(5, 1, 6, 8)
    noisy = squall.inject_noise(net, rank=0, into=into, example=images[:1])
    assert len(noisy.noises()) == count
    for only in noisy.noises().values():
        for noise in noisy.noises().values():
            noise.diagonal.fill_(noise is only)
        assert (noisy(images) - net(images)).abs().max() > 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_flat_images_give_finite_gradients_in_any_precision(dtype):
    images = torch.zeros(1, 1, 8, 8, dtype=dtype, requires_grad=True)
    net = nn.Sequential(nn.Conv2d(1, 1, 8, bias=False), nn.Flatten(), nn.Linear(1, 2)).to(dtype)
    logits = squall.inject_noise(net, into="both", example=images)(images)
    assert logits.dtype == dtype and torch.autograd.grad(logits.sum(), images)[0].isfinite().all()


def test_another_resolution_is_refused():
    noisy = squall.inject_noise(nn.Conv2d(1, 2, 3), into="activations", example=torch.rand(1, 1, 8, 8))
    with pytest.raises(squall.InputError, match=r"training resolution.*\(2, 7, 7\)"):
        noisy(torch.rand(1, 1, 9, 9))


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (small_net, {"rank": -1}, "rank=-1"),
        (small_net, {"into": "inputs"}, "choose from weights"),
        (small_net, {"into": "both"}, "pass example"),
        (small_net, {"into": "both", "example": torch.zeros(1, 3, 8, 8)}, "cannot take an example"),
        (nn.ReLU, {}, "convolution or a linear layer"),
        (lambda: squall.inject_noise(small_net()), {}, "already has"),
        (lambda: nn.LazyLinear(3), {}, "lazy"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)), {}, "remove the parametrization"),
    ],
)
def test_mistakes_name_their_cure(make, arguments, message):
    with pytest.raises(squall.InputError, match=message):
        squall.inject_noise(make(), **arguments)
