import pytest
import torch
from toys import Wrapped, best_margin, coin_model, inside, linear, noisy

import squall
from squall import L2, Linf, attacks, losses
from squall.attacks.rules import Halving
from squall.core.threats import lengths

THREATS = [Linf(0.02), L2(0.1)]
GRADIENT = [attacks.FGSM(), attacks.PGD(60), attacks.APGD(60, stop=False), attacks.AggMo(300, 2)]
QUERY = [attacks.Square(600), attacks.SPSA(30, pairs=32), attacks.NAttack(80, population=40)]
SHORT = [
    attacks.FGSM(),
    attacks.PGD(5, restarts=3),
    attacks.APGD(5, 2),
    attacks.AggMo(5, 2),
    attacks.Gust(20),
    attacks.Square(20),
    attacks.SPSA(3, pairs=4),
    attacks.NAttack(3, population=4),
    attacks.DDN(10),
    attacks.CW(10, rounds=2),
    attacks.Transfer(10, source=linear(3)[0], smoothing=0.02),
]


def name(value):
    return type(value).__name__


@pytest.mark.parametrize("threat", THREATS, ids=name)
@pytest.mark.parametrize("attack", GRADIENT, ids=name)
def test_gradient_attacks_reach_a_linear_models_optimum(attack, threat):
    model, images, labels = linear()
    adversarial = attack(model, images, labels, threat, seed=0)
    assert inside(adversarial, images, threat)
    assert torch.allclose(
        losses.margin(model(adversarial), labels), best_margin(model, images, labels, threat), atol=2e-3
    )


@pytest.mark.parametrize("threat", THREATS, ids=name)
def test_gust_turns_exactly_the_images_that_can_be_turned_among_many_classes(threat):
    model, images, labels = linear(classes=8, count=200)
    turned = model(attacks.Gust()(model, images, labels, threat)).argmax(1) != labels
    assert torch.equal(turned, best_margin(model, images, labels, threat) > 0)
    assert 20 < turned.sum() < 180


@pytest.mark.parametrize("threat", THREATS, ids=name)
@pytest.mark.parametrize("attack", [*QUERY, attacks.Transfer(source=linear()[0])], ids=name)
def test_black_box_attacks_come_near_the_optimum_without_a_gradient(attack, threat):
    model, images, labels = linear()
    adversarial = attack(Wrapped(torch.no_grad()(model.forward)), images, labels, threat, seed=0)
    before, best = losses.margin(model(images), labels), best_margin(model, images, labels, threat)
    assert (losses.margin(model(adversarial), labels) >= (0.7 * best + 0.3 * before).clamp_max(0)).all()


@pytest.mark.parametrize(
    "attack", [attacks.PGD(20, 8), attacks.APGD(30, 4), attacks.AggMo(100, 2), attacks.Gust(), *QUERY], ids=name
)
def test_no_attack_stops_at_a_lucky_draw(attack):
    model, images, labels = linear()
    defended, threat = noisy(model, 0.1), Linf(0.04)
    floor = squall.score(defended, attacks.FGSM()(model, images, labels, threat), labels, draws=200).value
    found = squall.score(defended, attack(defended, images, labels, threat, seed=0), labels, draws=200).value
    assert floor - 0.01 <= found <= floor + 0.06


def test_draws_average_to_the_expected_gradient():
    weight = torch.tensor([1.0, -1, 1, -1]).view(1, 1, 2, 2)

    def answer(x):
        margin = (x * (weight + 3 * torch.randn(1, 1, 2, 2))).sum((1, 2, 3))
        return torch.stack([torch.zeros_like(margin), margin], 1)

    images = torch.full((1, 1, 2, 2), 0.5)
    adversarial = attacks.FGSM(400, loss=losses.margin)(Wrapped(answer), images, [0], Linf(0.1), seed=0)
    assert torch.allclose(adversarial, images + 0.1 * weight)


@pytest.mark.parametrize("attack", [attacks.DDN(200), attacks.CW(200, step_size=0.003)], ids=name)
def test_least_distances_are_those_to_the_plane(attack):
    model, images, labels = linear()
    exact = -losses.margin(model(images), labels) / model[1].weight.diff(dim=0).norm()
    points, distances = attack.nearest(model, images, labels)
    assert (model(points).argmax(1) != labels).all()
    assert torch.allclose(distances, lengths(points - images))
    assert ((distances >= exact - 1e-5) & (distances <= 1.05 * exact + 0.003)).all()

    # Noise flips single calls far nearer than the plane, and those must not count.
    _, distances = attack.nearest(noisy(model), images, labels, seed=0)
    assert (distances >= exact - 0.02).all()
    assert (distances - exact).median() < 0.06


@pytest.mark.parametrize("attack", [*GRADIENT[1:], attacks.Gust(), *QUERY, attacks.DDN(), attacks.CW()], ids=name)
def test_targeted_attacks_reach_their_targets(attack):
    model, images, labels = linear(classes=4, count=12)
    targets = (labels + 1) % 4
    adversarial = attack(model, images, labels, L2(1.0), targets=targets, seed=0)
    assert torch.equal(model(adversarial).argmax(1), targets)


@pytest.mark.parametrize("attack", SHORT, ids=name)
def test_every_attack_repeats_stays_inside_and_leaves_the_generators(attack):
    model, images, labels = linear(3)
    images, threat = (4 * images - 1.5).clamp(0, 1), L2(0.3)
    state = torch.get_rng_state()
    with torch.inference_mode():
        first, second = (attack(noisy(model), images.clone(), labels.clone(), threat, seed=1) for _ in range(2))
    assert torch.equal(first, second)
    assert inside(first, images, threat)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_restarts_do_not_harvest_lucky_draws():
    images, labels = torch.rand(64, 1, 2, 2), torch.zeros(64, dtype=torch.long)
    adversarial = attacks.PGD(2, restarts=20)(coin_model(0.7), images, labels, Linf(0.1))
    assert squall.score(coin_model(0.7), adversarial, labels).value == pytest.approx(0.7, abs=0.04)


def test_a_users_surrogate_and_loss_are_followed():
    model, images, labels = linear()
    threat, hidden = Linf(0.02), Wrapped(lambda x: model(x.detach()))
    best = best_margin(model, images, labels, threat)
    led = attacks.PGD(surrogate=model)(hidden, images, labels, threat)
    assert torch.allclose(losses.margin(model(led), labels), best, atol=1e-4)
    helped = attacks.FGSM(loss=losses.toward(losses.margin))(model, images, labels, threat)
    assert torch.allclose(helped - images, images - led, atol=1e-6)


def test_apgd_checks_at_the_published_steps():
    assert list(Halving.intervals(100))[:8] == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda *problem: attacks.PGD(steps=0), "steps=0"),
        (lambda *problem: attacks.PGD(step_size=-1), "step_size=-1"),
        (lambda *problem: attacks.PGD(loss="margin"), "must be a function"),
        (lambda *problem: attacks.PGD()(*problem, 0.03), "squall.Linf"),
        (lambda *problem: attacks.DDN()(*problem, Linf(0.03)), "use an L2 threat"),
        (lambda *problem: attacks.PGD()(*problem, Linf(0.03), targets=[7] * 40), "target 7 is out of range"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(squall.InputError, match=message):
        call(*linear())
