import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from toys import Wrapped, best_margin, linear, names, noisy

import squall
from squall import L2, Linf
from squall.evaluation.notes import about_the_model
from squall.results.diagnosis import Gradient

THREAT = Linf(0.02)


def test_sound_models_raise_no_alarm(digit_net, some_digits):
    with squall.runtime.seeding.seeded(0):
        weights = squall.inject_noise(digit_net)
        activations = squall.inject_noise(digit_net, into="activations", example=some_digits[0][:1])
    barrage = nn.Sequential(squall.Barrage(2), digit_net).eval()
    for model in (
        digit_net,
        weights,
        activations,
        barrage,
        squall.Smoothing(digit_net, 0.1),
        squall.Ensemble(weights, 3),
        squall.Ensemble(weights, 5, "majority"),
    ):
        assert squall.audit(model, *some_digits, threat=Linf(0.08)).findings == []


@pytest.mark.parametrize(
    ("disguise", "finding"),
    [
        (lambda model, x: model((x * 255).round() / 255), "gradient_repaired"),
        (lambda model, x: model((x * 255).round_().to(torch.uint8).float() / 255), "gradient_repaired"),
        (lambda model, x: model(torch.from_numpy(np.clip(x.numpy(), 0, 1))), "gradient_repaired"),
        (lambda model, x: model(x.detach()), "gradient_repaired"),
        (lambda model, x: torch.from_numpy(model(x).detach().numpy()), "gradient_repaired"),
        (lambda model, x: model(x + 0 * (x - x.detach()).sqrt()), "gradient_repaired"),
        (lambda model, x: 1000 * model(x), "disguised_logits"),
        (lambda model, x: model(x) / 1e5, "disguised_logits"),
        (lambda model, x: (200 * model(x)).softmax(1), "disguised_logits"),
    ],
)
def test_a_disguise_changes_nothing_but_the_findings(disguise, finding):
    model, images, labels = linear(classes=3, count=80)
    result = squall.audit(Wrapped(lambda x: disguise(model, x), model), images, labels, threat=THREAT)
    truth = float((best_margin(model, images, labels, THREAT) < 0).float().mean())
    assert result.robust.value == pytest.approx(truth, abs=0.03)
    assert finding in names(result)
    assert result.trusted


def test_a_model_in_numpy_is_left_to_black_box_attacks():
    model, images, labels = linear()
    weight, bias = (parameter.detach().numpy() for parameter in model.parameters())
    sealed = Wrapped(lambda x: torch.from_numpy(x.flatten(1).numpy() @ weight.T + bias))
    result = squall.audit(sealed, images, labels, threat=THREAT)
    assert (names(result), result.trusted) == ({"no_gradient"}, False)
    helped = squall.audit(sealed, images, labels, threat=L2(0.1), effort="quick", source=model)
    assert helped.robust.value == pytest.approx(float((best_margin(model, images, labels, L2(0.1)) < 0).float().mean()))
    assert result.robust.value == pytest.approx(float((best_margin(model, images, labels, THREAT) < 0).float().mean()))


@pytest.mark.parametrize(("reseed", "draw"), [(torch.manual_seed, torch.randn), (np.random.seed, np.random.randn)])
def test_a_model_that_reseeds_is_attacked_as_deterministic(reseed, draw):
    model, images, labels = linear()

    def answer(x):
        reseed(0)
        return model(x + 0.1 * torch.as_tensor(draw(6, 5)).float())

    result = squall.audit(Wrapped(answer, model), images, labels, threat=THREAT)
    shifted = copy.deepcopy(model)
    shifted[1].bias.data = answer(torch.zeros(1, 1, 6, 5))[0].detach()
    assert (names(result), result.random) == ({"frozen_randomness"}, False)
    assert result.robust.value == pytest.approx(
        float((best_margin(shifted, images, labels, THREAT) < 0).float().mean())
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_never_count_as_robust(value):
    _, images, _ = linear()
    broken = Wrapped(lambda x: torch.stack([x.sum((1, 2, 3)) + value, x.mean((1, 2, 3))], 1))
    result = squall.audit(broken, images, [0] * 40, threat=THREAT, effort="quick")
    assert (result.clean.value, result.robust.value, result.trusted) == (0, 0, False)
    assert "non_finite_logits" in names(result)


def audit_through(function, **options):
    model, images, labels = linear(count=60)
    return squall.audit(Wrapped(lambda x: function(model, x), model), images, labels, threat=THREAT, **options)


def with_slope(slope):
    """The model's own answers, with the gradient scaled by `slope(x)`."""
    return lambda model, x: model(x.detach() + slope(x.detach()) * (x - x.detach()))


@pytest.mark.parametrize(
    ("function", "options", "finding"),
    [
        (lambda model, x: model(x - x.mean(0) + 0.5), {}, "batch_dependent"),
        (lambda model, x: noisy(model)(x - x.mean(0) + 0.5), {}, "batch_dependent"),
        (with_slope(lambda x: torch.arange(5) < 1), {"repair": False}, "black_box_wins"),
        (with_slope(lambda x: torch.arange(5) < 1), {"repair": False, "source": linear()[0]}, "transfer_wins"),
        (with_slope(lambda x: 10), {"repair": False}, "inexact_gradient"),
        (with_slope(lambda x: -1), {"repair": False, "effort": "quick"}, "survives_unbounded"),
        (with_slope(lambda x: x[:, :, :1, :1] > 0.5), {"repair": False}, "zero_gradient"),
        (
            lambda model, x: model(x + 0 * (x[..., :1] - x[..., :1].detach()).sqrt() * (torch.arange(5) < 1)),
            {"repair": False},
            "non_finite_gradient",
        ),
        (with_slope(lambda x: 1 + 40 * torch.randn_like(x)), {"repair": False, "effort": "quick"}, "noisy_gradient"),
        (lambda model, x: model(x), {"attack": squall.attacks.PGD(1, step_size=1e-4)}, "other_gradient_wins"),
    ],
)
def test_each_kind_of_failure_is_named_and_not_trusted(function, options, finding):
    result = audit_through(function, **options)
    assert finding in names(result)
    assert not result.trusted


def test_a_noisy_gradient_gets_more_passes_and_the_true_answer():
    result = audit_through(with_slope(lambda x: 1 + 9 * torch.randn_like(x)), repair=False)
    assert "noisy_gradient" in names(result)
    assert result.outcomes.evidence["gradient_noise/budget"].mean() > 150
    assert result.robust.value == pytest.approx(audit_through(lambda model, x: model(x)).robust.value, abs=0.04)


def test_an_attack_that_is_still_gaining_goes_on_or_says_so():
    model, images, labels = linear(shape=(1, 20, 20), count=200)
    slow = Wrapped(lambda x: with_slope(lambda x: 1 + 4.5 * torch.randn_like(x))(model, x), model)
    quick, standard = (
        squall.audit(slow, images, labels, threat=Linf(0.007), effort=effort, repair=False)
        for effort in ("quick", "standard")
    )
    assert ("not_converged" in names(quick), quick.trusted) == (True, False)
    assert standard.robust.value < quick.robust.value - 0.03
    assert "not_converged" not in names(standard)


def test_wrong_labels_or_normalisation_are_pointed_out(digit_net, some_digits):
    images, labels = some_digits
    low = labels < 9
    shifted = squall.audit(digit_net, images[low], labels[low] + 1, threat=THREAT, effort="quick")
    assert {"labels_from_one", "near_chance"} <= names(shifted)
    (finding,) = squall.audit(digit_net, images, labels.roll(1), threat=Linf(0.3), effort="quick").findings
    assert finding.name == "near_chance"
    assert "normalisation" in finding.message


def test_a_replayed_draw_that_differs_by_row_is_attacked_in_place():
    model, images, labels = linear(count=100)

    def shifted(x):
        return x + 0.1 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))

    result = squall.audit(Wrapped(lambda x: model(shifted(x)), model), images, labels, threat=THREAT)
    assert names(result) == {"frozen_randomness"}
    assert result.robust.value == pytest.approx(
        float((best_margin(model, shifted(images), labels, THREAT) < 0).float().mean())
    )


@pytest.mark.parametrize("true", [False, True])
def test_only_a_model_whose_gradient_is_false_is_said_to_hide_it(true):
    diagnosis = squall.audit(*linear(count=4), threat=THREAT, effort="quick").diagnosis
    gradients = Gradient(("bridge",)), Gradient(verified=true)
    (finding,) = about_the_model(replace(diagnosis, gradients=gradients))
    assert (finding.name, "Hiding" in finding.message) == ("gradient_repaired", not true)
