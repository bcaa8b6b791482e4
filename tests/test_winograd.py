import pytest
import torch
import torch.nn.functional as F

from squall import inject_noise
from squall.nets.resnet import ResNet
from squall.runtime import planner, winograd
from squall.runtime.calling import user_model
from squall.runtime.fast import Plan, tuned
from squall.runtime.jit import in_parallel
from squall.runtime.processes import ProcessGroup
from squall.runtime.seeding import seeded
from squall.training.learner import Learner
from squall.training.recipe import read_recipe

needs_kernels = pytest.mark.skipif(not winograd.available(), reason="needs AVX2 or AVX-512, without AMX")
IMAGES = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def derivatives(convolve, x, weight, bias):
    """The output, the gradients of a loss, and the gradients of a loss on the input's gradient."""
    leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
    out = convolve(*leaves)
    first = torch.autograd.grad(out.float().square().sum(), leaves, create_graph=True)
    return out, *first, *torch.autograd.grad(first[0].square().sum(), leaves)


@needs_kernels
@pytest.mark.parametrize(("bfloat16", "error"), [(False, 1e-5), (True, 2e-2)])
@pytest.mark.parametrize("shape", [(2, 16, 32, 32), (3, 32, 7, 5), (40, 48, 1, 1), (1, 16, 2, 37)])
def test_outputs_and_two_orders_of_gradients_match_torch(shape, bfloat16, error, two_threads):
    if bfloat16 and not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("needs bfloat16")

    def fast(x, weight, bias):
        with torch.autocast("cpu", enabled=bfloat16), winograd.Winograd():
            return F.conv2d(x, weight, bias=bias, padding=1)

    with seeded(0):
        shape = (shape[0] + 8, *shape[1:])
        given = torch.randn(shape), torch.randn(32, shape[1], 3, 3), torch.randn(32)
    found = derivatives(fast, *given)
    assert found[0].grad_fn.name() == "ConvolutionBackward"
    assert found[0].dtype == (torch.bfloat16 if bfloat16 else torch.float32)
    for ours, theirs in zip(found, derivatives(lambda *args: F.conv2d(*args, padding=1), *given), strict=True):
        assert (ours - theirs).norm() < error * theirs.norm()


@pytest.mark.parametrize(
    ("weight", "options"),
    [
        ((16, 16, 3, 3), {"stride": 2}),
        ((16, 16, 3, 3), {"padding": (1, 0)}),
        ((16, 16, 3, 3), {"dilation": 2}),
        ((16, 8, 3, 3), {"groups": 2}),
        ((16, 16, 1, 1), {}),
        ((10, 16, 3, 3), {}),
    ],
)
def test_other_convolutions_are_left_to_torch(weight, options):
    x, weight, options = torch.randn(2, 16, 8, 8), torch.randn(weight), {"padding": 1} | options
    with winograd.Winograd():
        found = F.conv2d(x, weight, **options)
    assert torch.equal(found, F.conv2d(x, weight, **options))


def test_a_wrong_number_of_channels_or_biases_is_still_an_error():
    with winograd.Winograd():
        with pytest.raises(RuntimeError, match="channels"):
            F.conv2d(torch.randn(2, 16, 8, 8), torch.randn(16, 32, 3, 3), padding=1)
        with pytest.raises(RuntimeError, match="bias"):
            F.conv2d(torch.randn(2, 16, 8, 8), torch.randn(32, 16, 3, 3), torch.zeros(16), padding=1)


@needs_kernels
def test_only_a_large_job_without_a_repair_is_planned_with_the_kernels():
    with seeded(0):
        net = ResNet(8).eval()
    with user_model(net, IMAGES) as user:
        assert planner.plan_attack(user, IMAGES, 10**6, exact=True).plan.winograd
        assert not planner.plan_attack(user, IMAGES, 10**3, exact=True).plan.winograd
        assert not planner.plan_attack(user, IMAGES, 10**6, exact=True, repair=lambda model: model).plan.winograd
    assert planner.plan_training(net, IMAGES.repeat(16, 1, 1, 1), 10**9, "float32", "auto").winograd


@needs_kernels
def test_a_frozen_networks_fused_blocks_give_its_logits_and_gradient(monkeypatch):
    with seeded(0):
        model, images = inject_noise(ResNet(14)), torch.rand(8, 3, 17, 14)
    found, calls, apply = [], [], winograd.FrozenBlock.apply
    monkeypatch.setattr(winograd.FrozenBlock, "apply", lambda *args: calls.append(1) or apply(*args))
    for plan in (Plan(), Plan(channels_last=True, winograd=True)):
        learner = Learner(model, read_recipe(), plan, ProcessGroup(torch.device("cpu")))
        with learner.frozen(), seeded(0):
            logits = learner(images.requires_grad_())
            found.append((logits, *torch.autograd.grad(logits.square().sum(), images)))
    model.eval()(images)
    assert len(calls) == 4
    for ours, theirs in zip(*found, strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_a_stored_plan_runs_on_a_processor_without_the_kernels(monkeypatch):
    monkeypatch.setattr(winograd, "available", lambda: False)
    net = ResNet(8).eval()
    assert torch.equal(tuned(net, Plan(winograd=True), IMAGES)(IMAGES), net(IMAGES))


def test_threads_cover_the_range_once_and_pass_on_an_error(two_threads):
    seen = []
    in_parallel(lambda first, last: seen.extend(range(first, last)), 7)
    assert sorted(seen) == list(range(7))
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda first, last: 1 / (last - 7), 7)
