from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import Wrapped

from squall import inject_noise
from squall.runtime import planner
from squall.runtime.calling import user_model
from squall.runtime.fast import Plan, PooledNoise, tuned
from squall.runtime.seeding import seeded


def network():
    with seeded(0):
        net = nn.Sequential(
            *(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 5)),
        )
        for _ in range(30):
            net(torch.rand(8, 3, 16, 16))
    return net.eval()


IMAGES = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def chosen(model, passes=10**5, exact=False, **options):
    with user_model(model, IMAGES) as user:
        return planner.plan_attack(user, IMAGES, passes, exact=exact, **options)


def test_folding_keeps_noisy_weights_exact_and_skips_the_norms(monkeypatch):
    model = inject_noise(network())
    folded = tuned(model, Plan(fold=True), IMAGES)
    with seeded(1):
        expected = model(IMAGES)
    monkeypatch.setattr(F, "batch_norm", None)
    with seeded(1):
        assert torch.allclose(folded(IMAGES), expected, atol=1e-4)


def test_bfloat16_is_used_only_on_fit_hardware_and_large_jobs(monkeypatch):
    monkeypatch.setattr(planner, "has_fast_bfloat16", lambda device: True)
    assert chosen(network()).plan == Plan(bfloat16=True, channels_last=True, fold=True)
    assert chosen(network(), passes=10).plan == Plan()
    assert not chosen(network(), exact=True).plan.bfloat16
    monkeypatch.setattr(planner, "has_fast_bfloat16", lambda device: False)
    assert chosen(network()).plan == Plan(channels_last=True, fold=True)


def test_each_trick_is_dropped_for_a_model_that_breaks_under_it(monkeypatch):
    monkeypatch.setattr(planner, "has_fast_bfloat16", lambda device: True)

    class Offset(nn.Sequential):
        def forward(self, x):
            return self[0][1:]((self[0][0](x) + 3000) - 3000)

    class Viewing(nn.Sequential):
        def forward(self, x):
            return self[0](x.view(len(x), -1).view(x.shape))

    class Reusing(nn.Sequential):
        def forward(self, x):
            early = self[0][0](x)
            return self[0][2:](self[0][1](early) + 5 * early)

    assert not chosen(Offset(network())).plan.bfloat16
    assert chosen(Viewing(network())).plan == Plan(bfloat16=True, fold=True)
    assert chosen(Reusing(network())).plan == Plan(bfloat16=True, channels_last=True)


def test_pooled_noise_is_standard_fresh_and_the_same_in_any_layout():
    like = torch.empty(8, 16, 20, 20)
    with PooledNoise():
        with seeded(0):
            first, second, kept = torch.randn_like(like), torch.randn_like(like), F.dropout(like.fill_(1), 0.25)
        with seeded(0):
            other = torch.randn_like(like.to(torch.bfloat16, memory_format=torch.channels_last))
    assert (float(first.mean()), float(first.std())) == pytest.approx((0, 1), abs=0.02)
    assert abs((first * second).mean()) < 0.02
    assert (float(kept.mean()), float((kept == 0).float().mean())) == pytest.approx((1, 0.25), abs=0.02)
    assert torch.equal(other, first.bfloat16())


def test_pooled_noise_fills_in_place_with_the_given_moments():
    with PooledNoise(), seeded(0):
        normal, uniform = torch.empty(8, 16, 20, 20).normal_(2, std=3), torch.empty(8, 16, 20, 20).uniform_(-1, 5)
    assert (float(normal.mean()), float(normal.std())) == pytest.approx((2, 3), abs=0.06)
    assert (float(uniform.min()), float(uniform.max())) == pytest.approx((-1, 5), abs=0.01)


def test_a_model_that_cannot_be_copied_runs_unfolded():
    net = network()
    model = Wrapped(net, net)
    model.rows = (row for row in IMAGES)
    assert not chosen(model).plan.fold


def test_a_large_job_is_compiled_where_that_pays_and_the_compiler_works(monkeypatch):
    assert not chosen(network(), passes=10**12).plan.compile
    monkeypatch.setitem(planner.COMPILE_WORK, "cpu", 0)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    assert chosen(network()).plan.compile
    assert not chosen(network(), repair=lambda model: model).plan.compile
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, inputs: 1 / 0))
    torch.compiler.reset()
    assert not chosen(network()).plan.compile


@pytest.mark.parametrize(
    ("draw", "moments"),
    [
        (lambda shape: torch.randn(shape, device="cpu"), (0, 1)),
        (lambda shape: torch.rand(*shape), (0.5, 12**-0.5)),
        (lambda shape: torch.distributions.Normal(2.0, 3.0).sample(shape), (2, 3)),
        (lambda shape: torch.distributions.Normal(2.0, 3.0).rsample(shape), (2, 3)),
    ],
)
def test_pooled_noise_serves_the_ways_in_which_others_draw(draw, moments):
    with PooledNoise() as noise, seeded(0):
        values = draw(torch.Size((8, 16, 20, 20)))
    assert noise.pools
    assert values.is_contiguous()
    assert (float(values.mean()), float(values.std())) == pytest.approx(moments, abs=0.06)
