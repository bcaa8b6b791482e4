"""Each objective on a linear model of two classes, where every attack's optimum is known.

The model's margin for class 1 is `2 x0 - x1 - 0.5`. A radius `eps` moves it by `3 eps` at most.
"""

import math

import pytest
import torch
from torch import nn

import squall
from squall.attacks import PGD
from squall.runtime.fast import Plan
from squall.runtime.processes import ProcessGroup
from squall.training.learner import Learner
from squall.training.loader import Batch
from squall.training.objectives import OBJECTIVES
from squall.training.recipe import read_recipe

EPS = 0.05
MARGINS = [0.3, 0.1, -0.2]  # in favour of each image's label
BATCH = Batch(
    torch.tensor([[0.65, 0.5], [0.45, 0.5], [0.4, 0.5]]).view(3, 1, 1, 2), torch.tensor([1, 0, 1]), torch.arange(3)
)


def linear():
    layer = nn.Linear(2, 2)
    layer.load_state_dict({"weight": torch.tensor([[0.0, 0.0], [2.0, -1.0]]), "bias": torch.tensor([0.0, -0.5])})
    return nn.Sequential(nn.Flatten(), layer)


def objective(name, model=None, **settings):
    recipe = read_recipe({"objective": name, "eps": EPS, "steps": 10} | settings)
    return OBJECTIVES[name](recipe, Learner(model or linear(), recipe, Plan(), ProcessGroup(torch.device("cpu"))), 3, 1)


def chance(margin):
    return 1 / (1 + math.exp(-margin))


def entropy(margin):
    return -math.log(chance(margin))


def kl(first, second):
    return sum(chance(sign * first) * math.log(chance(sign * first) / chance(sign * second)) for sign in (1, -1))


def mart(margin):
    attacked = margin - 3 * EPS
    return entropy(attacked) - math.log(1.0001 - chance(-attacked)) + 6 * kl(margin, attacked) * chance(-margin)


@pytest.mark.parametrize(
    ("name", "settings", "formula"),
    [
        ("clean", {}, entropy),
        ("pgd", {}, lambda m: entropy(m - 3 * EPS)),
        ("pgd", {"norm": "l2", "steps": 60}, lambda m: entropy(m - 5**0.5 * EPS)),
        ("half", {}, lambda m: (entropy(m) + entropy(m - 3 * EPS)) / 2),
        ("mart", {}, mart),
        ("fast", {"step_size": 2 * EPS}, lambda m: entropy(m - 3 * EPS)),
    ],
)
def test_the_loss_is_its_formula(name, settings, formula):
    assert objective(name, **settings)(BATCH).item() == pytest.approx(sum(map(formula, MARGINS)) / 3, abs=1e-5)


def test_noisy_fgsm_steps_a_radius_from_within_two_and_is_not_projected():
    model, seen = linear(), []
    model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].detach()))
    batch = Batch(*(torch.cat([column] * 50) for column in BATCH))
    objective("nfgsm", model)(batch)
    start, end = seen
    assert 1.9 * EPS < (start - batch.images).abs().max() <= 2 * EPS + 1e-6
    against_label = (1 - 2 * batch.labels[:, None]) * torch.tensor([1, -1])
    torch.testing.assert_close((end - start).flatten(1), EPS * against_label)


def test_fast_fgsm_takes_one_step_of_a_radius_and_a_quarter_in_train_mode():
    model, seen = linear(), []
    model.register_forward_pre_hook(lambda module, inputs: seen.append((module.training, inputs[0].detach())))
    objective("fast", model)(BATCH)
    (first_mode, start), (second_mode, end) = seen
    uphill = torch.tensor([-1.0, 1.0]) * (2 * BATCH.labels - 1).view(3, 1, 1, 1)
    assert first_mode and second_mode and not torch.equal(start, BATCH.images)
    assert torch.allclose(end, (start + 1.25 * EPS * uphill).clamp(BATCH.images - EPS, BATCH.images + EPS))


def test_trades_reaches_a_corner_and_differentiates_the_clean_side_too():
    model = linear()
    image = Batch(*(part[:1] for part in BATCH))
    loss = objective("trades", model, eps=0.25)(image)
    loss.backward()

    def expected(side, shift=0.0):
        return entropy(0.3 + shift) + 6 * kl(0.3 + shift, 0.3 + shift + side * 0.75)

    (side,) = (side for side in (1, -1) if loss.item() == pytest.approx(expected(side), abs=1e-5))
    assert model[1].bias.grad[1] == pytest.approx((expected(side, 1e-5) - expected(side, -1e-5)) / 2e-5, abs=1e-4)


def test_mma_finds_each_margin_and_trains_on_those_below_the_cap():
    mma = objective("mma", max_eps=0.098)
    loss = mma(BATCH)
    assert mma.radii.tolist() == pytest.approx([0.3 / 3, 0.1 / 3, 0.005], abs=2e-4)
    # The first image's margin is over the cap, the second is moved onto the boundary, and the third is wrong already.
    assert loss.item() == pytest.approx(sum(map(entropy, MARGINS)) / 9 + 2 / 9 * (entropy(0) + entropy(-0.2)), abs=1e-4)


@pytest.mark.parametrize(
    ("progress", "start", "used"),
    [
        (0.0, [0.05, 0.05, 0.05], [0.05, 0.05, 0.0]),  # the warm-up
        (0.5, [0.05, 0.05, 0.05], [0.051, 0.049, 0.045]),  # grows, shrinks, and is wrong
        (0.5, [0.095, 0.03, 0.0], [0.095, 0.03, 0.0]),  # holds at its radius, but not beyond
    ],
)
def test_iaat_moves_each_radius_by_its_rule(progress, start, used):
    iaat = objective("iaat", gamma=0.01, steps=12)
    iaat.progress, iaat.radii = progress, torch.tensor(start)
    loss = iaat(BATCH)
    assert iaat.radii.tolist() == pytest.approx(used if progress else start)
    assert loss.item() == pytest.approx(sum(entropy(m - 3 * eps) for m, eps in zip(MARGINS, used, strict=True)) / 3)


@pytest.mark.parametrize(("steps", "reach"), [(1, 0.6), (2, 1.0)])
def test_l2l_adds_up_its_attackers_steps_within_the_ball(steps, reach):
    l2l = objective("l2l", steps=steps, attacker_width=1)
    l2l.attacker.forward = lambda images, gradient: 0.6 * gradient.sign()
    assert l2l(BATCH).item() == pytest.approx(sum(entropy(m - 3 * reach * EPS) for m in MARGINS) / 3)


def test_the_l2l_attacker_nears_the_optimum_and_leaves_the_classifier_alone():
    model = linear()
    l2l = objective("l2l", model, steps=1, attacker_width=8)
    repeated = Batch(*(torch.cat([part] * 20) for part in BATCH))  # or BatchNorm stores too wide a variance
    for _ in range(150):
        l2l.after_step(repeated)
    least, most = (sum(entropy(m - 3 * reach * EPS) for m in MARGINS) / 3 for reach in (0.8, 1))
    assert least < l2l(BATCH).item() < most + 1e-6
    assert all(parameter.grad is None for parameter in model.parameters())


class Alternating(nn.Module):
    """Adds 1 to the margin of class 1 on one call, and takes 1 from it on the next."""

    sign = 1

    def forward(self, logits):
        self.sign = -self.sign
        return logits + torch.tensor([0.0, self.sign])


def test_advrt_takes_the_log_of_the_mean_softmax():
    loss = objective("advrt", linear().append(Alternating()), noise="weights", draws=4)(BATCH)
    expected = [-math.log((chance(m - 3 * EPS + 1) + chance(m - 3 * EPS - 1)) / 2) for m in MARGINS]
    assert loss.item() == pytest.approx(sum(expected) / 3, abs=1e-5)


def test_adaptation_follows_the_network_as_it_was_and_ignores_labels():
    model = linear()
    adapt = objective("adapt", model, noise="weights")
    with torch.no_grad():
        model[1].bias[1] += 1
    unlabelled = BATCH._replace(labels=torch.zeros(3, dtype=torch.long))
    assert adapt(unlabelled).item() == pytest.approx(sum(kl(m, m + 1) for m in (0.3, -0.1, -0.2)) / 3, abs=1e-6)
    assert adapt.truth(unlabelled).tolist() == [1, 0, 0]


def test_an_attack_leaves_batch_norm_alone(net, few):
    objective("pgd", net)(Batch(*few, torch.arange(100)))
    assert net[1].num_batches_tracked == 1


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_combines_with_noise_and_the_barrage(name, net, few, quick):
    settings = quick | {"epochs": 1, "limit": 32, "steps": 1, "attacker_width": 2, "validation": 0}
    model = squall.train(net, few, objective=name, noise="both", barrage=1, exclude=["denoise", "zoom"], **settings)
    assert model(few[0]).isfinite().all()
    assert not torch.equal(model[1].net[0].weight, net[0].weight)


def test_adversarial_training_beats_clean_training_under_attack(net, digits):
    images, labels = squall.data.digits("test")
    settings = {"eps": 0.15, "steps": 3, "epochs": 6, "batch_size": 32, "lr": 0.03, "shift": 0, "flip": False}
    right = {}
    for name in ("clean", "half"):
        model = squall.train(net, digits, objective=name, **settings)
        right[name] = (model(PGD(steps=10)(model, images, labels, squall.Linf(0.15))).argmax(1) == labels).sum() / 500
    assert right["half"] > right["clean"] + 0.15
