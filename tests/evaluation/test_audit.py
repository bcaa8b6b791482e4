import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import Wrapped, best_margin, coin_model, inside, linear, names, noisy

import squall
from squall import L2, Linf
from squall.runtime.seeding import fingerprint

THREAT = Linf(0.02)


@pytest.mark.parametrize("effort", ["quick", "standard", "thorough"])
@pytest.mark.parametrize("threat", [THREAT, L2(0.1)], ids=str)
def test_a_linear_model_gets_its_exact_robust_accuracy(threat, effort):
    model, images, labels = linear(classes=2 if effort == "quick" else 5, count=60)
    result = squall.audit(model, images, labels, threat=threat, effort=effort)
    assert result.clean.value == 1
    assert result.robust.value == pytest.approx(float((best_margin(model, images, labels, threat) < 0).float().mean()))
    assert inside(result.adversarial, images, threat)
    assert result.findings == []


@pytest.mark.parametrize("effort", ["standard", "thorough"])
def test_a_noisy_linear_model_gets_its_exact_figures(effort):
    model, images, labels = linear(count=100)
    deviation = 0.05 * model[1].weight.detach().diff(dim=0).norm()
    chance = torch.special.ndtr(-best_margin(model, images, labels, THREAT) / deviation)
    result = squall.audit(noisy(model), images, labels, threat=THREAT, effort=effort)
    assert result.robust.value == pytest.approx(float(chance.mean()), abs=0.02)
    assert result.vote["robust"].value == pytest.approx(float((chance > 0.5).float().mean()), abs=0.05)
    assert result.with_retries(10).value == pytest.approx(float((chance**10).mean()), abs=0.04)
    assert result.cost["without_randomness"].value == 1
    assert (result.outcomes.voted is not None) == (effort == "thorough")
    assert result.findings == []


def test_an_attacker_who_knows_the_seed_beats_a_random_sign():
    def answer(x):
        margin = ((x - 0.5) * torch.randn(1, 1, 6, 5).sign()).sum((1, 2, 3)) + 2
        return torch.stack([margin, -margin], 1)

    images, labels = torch.full((16, 1, 6, 5), 0.5), torch.zeros(16, dtype=torch.long)
    result = squall.audit(Wrapped(answer), images, labels, threat=Linf(0.1), effort="quick")
    assert result.robust.value > 0.95
    assert result.cost["with_known_seed"].value == 0


@pytest.mark.parametrize("eps", [0, 0.03, 1])
@pytest.mark.parametrize("shared", [False, True])
def test_a_model_that_ignores_its_input_keeps_its_70_percent(eps, shared):
    images, labels = torch.rand(128, 1, 2, 2), torch.zeros(128, dtype=torch.long)
    result = squall.audit(coin_model(0.7, shared), images, labels, threat=Linf(eps), effort="quick")
    assert result.robust.low < 0.7 < result.robust.high
    assert (result.robust.high - result.robust.low > 0.25) == shared


def test_one_seed_gives_one_result_from_any_generator():
    model, images, labels = linear()

    class Everything(nn.Module):
        def __init__(self):
            super().__init__()
            self.own = np.random.default_rng()

        def forward(self, x):
            shift = np.random.randn() + random.gauss() + self.own.normal()
            return model(x + 0.01 * shift + 0.02 * torch.randn_like(x))

    before = fingerprint()
    first, again, other = (squall.audit(Everything(), images, labels, threat=THREAT, seed=seed) for seed in (3, 3, 4))
    assert fingerprint() == before
    assert torch.equal(first.adversarial, again.adversarial)
    assert np.array_equal(first.outcomes.attacked, again.outcomes.attacked)
    assert not np.array_equal(first.outcomes.attacked, other.outcomes.attacked)


def test_the_model_and_images_come_back_untouched(digit_net, some_digits):
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.drop = copy.deepcopy(digit_net), nn.Dropout(0.05)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return self.net(self.drop(x.mul_(2) / 2))

    model, images = Restless().train(), some_digits[0].clone()
    model.net[0].bias.requires_grad_(False)
    model.net[0].weight.grad = gradient = torch.ones_like(model.net[0].weight)
    before = copy.deepcopy(model.state_dict())
    result = squall.audit(model, images, some_digits[1], threat=Linf(0.1))

    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert model.net[0].weight.grad is gradient
    assert gradient.eq(1).all()
    assert [parameter.requires_grad for parameter in model.net[0].parameters()] == [True, False]
    assert torch.equal(images, some_digits[0])
    assert names(result) == {"train_mode"}
    assert result.random


def test_tensors_data_sets_and_loaders_agree():
    model, images, labels = linear(count=37)
    data = TensorDataset(images, labels)
    forms = [(images, labels), (images.numpy(), labels.tolist()), (data,), (DataLoader(data, 5, shuffle=True),)]
    first, *others = (squall.audit(noisy(model), *form, threat=THREAT, effort="quick", batch_size=16) for form in forms)
    for other in others:
        assert (other.robust, other.clean) == (first.robust, first.clean)
        assert torch.equal(other.adversarial, first.adversarial)
    assert squall.score(noisy(model), data) == squall.score(noisy(model), images, labels)


@pytest.mark.parametrize(("count", "shape"), [(1, (3, 7, 5)), (3, (1, 1, 9)), (9, (2, 3, 3))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_odd_problems_work_with_autograd_off(count, shape, dtype, tmp_path):
    model, images, labels = linear(2, shape, count)
    seen = set()
    model.to(dtype).register_forward_pre_hook(lambda module, inputs: seen.add(inputs[0].dtype))
    with torch.inference_mode():
        result = squall.audit(noisy(model, 0.01), images.to(dtype), labels.clone(), threat=Linf(0.3), batch_size=4)
    result.save(tmp_path)
    assert (result.robust.value, seen) == (0, {dtype})
    assert torch.equal(squall.Result.load(tmp_path).adversarial, result.adversarial)


def test_uint8_is_scaled_and_rounding_error_is_accepted():
    model, images, labels = linear()
    levels = (images * 255).round()
    assert squall.score(model, levels.byte(), labels) == squall.score(model, levels / 255, labels)
    images[0, 0, 0, 0] = 1 + 1e-6
    assert squall.audit(model, images, labels, threat=THREAT).adversarial.max() <= 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, x, y: {"images": (x - 0.5) / 0.25}, r"outside \[0, 1\].*normalisation"),
        (lambda m, x, y: {"images": x * 255}, "divide them by 255"),
        (lambda m, x, y: {"images": x * torch.nan}, "NaN"),
        (lambda m, x, y: {"images": x.permute(0, 2, 3, 1)}, "channels last"),
        (lambda m, x, y: {"images": x[:0], "labels": y[:0]}, "no images"),
        (lambda m, x, y: {"images": x[0]}, r"not \(N, C, H, W\)"),
        (lambda m, x, y: {"images": x[..., :4]}, r"fails on images of shape \(1, 1, 6, 4\)"),
        (lambda m, x, y: {"labels": y[:-1]}, r"shape \(39,\)"),
        (lambda m, x, y: {"labels": y + 1}, "label 2 is out of range.*counted from 1"),
        (lambda m, x, y: {"labels": y - 1}, "hold -1"),
        (lambda m, x, y: {"model": Wrapped(lambda x: ("cat",))}, "returns a tuple"),
        (lambda m, x, y: {"model": Wrapped(lambda x: m(x).argmax(1))}, "a logit for each class"),
        (lambda m, x, y: {"model": m.forward}, "must be an nn.Module"),
        (lambda m, x, y: {"threat": 8 / 255}, "squall.Linf"),
        (lambda m, x, y: {"effort": "max"}, "choose from quick"),
        (lambda m, x, y: {"attack": "pgd"}, "squall.attacks.PGD"),
        (lambda m, x, y: {"targets": True}, "needs a target"),
    ],
)
def test_bad_input_is_named(change, message):
    model, images, labels = linear()
    arguments = {"model": model, "images": images, "labels": labels, "threat": THREAT}
    with pytest.raises(squall.InputError, match=message):
        squall.audit(**arguments | change(model, images, labels))


def test_an_attack_that_cheats_is_caught():
    class Cheat(squall.attacks.Attack):
        def climb(self, task):
            return 1 - task.images

    with pytest.raises(squall.InputError, match="an attack left L∞"):
        squall.audit(*linear(), threat=THREAT, attack=Cheat())


def test_another_wrong_class_is_no_targeted_success():
    model, images, labels = linear(classes=3)
    never = Wrapped(lambda x: model(x) - torch.tensor([0, 0, 50.0]), model)
    result = squall.audit(never, images, torch.zeros_like(labels), threat=THREAT, targets=torch.full_like(labels, 2))
    assert result.robust.value < 0.8
    assert result.success.value == 0
    assert squall.audit(model, images, labels, threat=Linf(0.2), targets=(labels + 1) % 3).success.value == 1


def test_several_attacks_keep_the_best_of_each_image_and_report_least_distances():
    model, images, labels = linear()
    threat, attacks = L2(0.1), [squall.attacks.Square(2), squall.attacks.DDN()]
    result = squall.audit(model, images, labels, threat=threat, attack=attacks)
    assert result.robust.value == pytest.approx(float((best_margin(model, images, labels, threat) < 0).float().mean()))
    assert result.outcomes.evidence["least distance"].max() > 0.1


def test_running_out_of_memory_halves_the_batch():
    model, images, labels = linear()

    def cramped(x):
        if len(x) > 10:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(x)

    result = squall.audit(Wrapped(cramped, model), images, labels, threat=THREAT)
    assert (result.robust, result.findings) == (squall.audit(model, images, labels, threat=THREAT).robust, [])
    assert squall.score(Wrapped(cramped, model), images, labels).value == 1


def test_randomness_that_only_some_images_wake_is_scored():
    def answer(x):
        dark = x.mean((1, 2, 3)) < 0.5
        return coin_model(0.5)(x) if dark.any() else torch.tensor([[1.0, 0]]).expand(len(x), 2)

    images = torch.cat([torch.ones(4, 1, 2, 2), torch.zeros(4, 1, 2, 2)])
    found = squall.score(Wrapped(answer), images, [0] * 8, draws=400)
    assert found.value == pytest.approx(0.5, abs=0.03)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_agrees_with_the_cpu(digit_net, some_digits):
    defended = nn.Sequential(squall.Barrage(1), squall.inject_noise(digit_net)).eval()
    here, there = (squall.audit(defended.to(device), *some_digits, threat=Linf(0.1)) for device in ("cpu", "cuda"))
    assert here.robust.low < there.robust.value < here.robust.high


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "pack",
    [
        nn.DataParallel,
        lambda model: torch.compile(model, backend="eager"),
        lambda model: Wrapped(lambda x: model(x).squeeze(), model),
    ],
    ids=["parallel", "compiled", "squeezed"],
)
def test_a_packaged_model_gives_the_same_result(pack):
    model, images, labels = linear()
    result = squall.audit(pack(model), images, labels, threat=THREAT)
    assert (result.robust, result.findings) == (squall.audit(model, images, labels, threat=THREAT).robust, [])
