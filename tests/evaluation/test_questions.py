"""What a reviewer asks beside the headline: the baseline, abstention, their own images, and a known seed."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import Wrapped, best_margin, exact_accuracy, linear, names, noisy
from zoo import ZOO
from zoo.parts import Step

import squall
from squall import Linf
from squall.nets.normalize import Normalize

THREAT = Linf(0.02)


@pytest.mark.parametrize(
    "defend",
    [
        lambda net: noisy(net, 0.1),
        lambda net: squall.inject_noise(net),
        lambda net: nn.Sequential(Step(lambda x: (x * 31).round() / 31), net),
        lambda net: nn.Sequential(Step(lambda x: x + 0.1 * torch.randn_like(x)), *net),
        lambda net: Wrapped(lambda x: net.forward(x.flip(3)), net),
        lambda net: squall.Ensemble(squall.Smoothing(net, 0.1), 3, "majority"),
    ],
    ids=["noise", "weight noise", "rounding", "flat", "forward", "vote"],
)
def test_the_baseline_is_the_robust_accuracy_of_the_classifier_inside(defend):
    net, images, labels = linear(classes=3, count=60)
    result = squall.audit(defend(net), images, labels, threat=THREAT)
    assert (result.baseline.value, result.baseline_clean.value) == (exact_accuracy(net, images, labels, THREAT), 1)
    gain = result.gain_over_baseline
    assert gain.low < gain.value == pytest.approx(result.robust.value - result.baseline.value)


def test_the_baseline_keeps_the_normalisation_that_the_defence_applies():
    net, images, labels = linear(classes=3, count=60)
    inner = copy.deepcopy(net)
    inner[1].bias.data.zero_()
    inner[1].weight.data *= 0.25
    defended = Wrapped(lambda x: inner((x + 0.05 * torch.randn_like(x) - 0.5) / 0.25), inner)
    result = squall.audit(defended, images, labels, threat=THREAT)
    assert result.baseline.value == pytest.approx(exact_accuracy(net, images, labels, THREAT), abs=0.035)


def test_a_plain_classifier_has_no_baseline(digit_net, some_digits):
    for model in (digit_net, nn.Sequential(Normalize(0.0, 0.5), digit_net), Wrapped(digit_net, digit_net)):
        assert squall.audit(model, *some_digits, threat=THREAT, effort="quick").baseline is None


def test_a_defence_hooked_onto_the_normalisation_has_a_baseline(digit_net, some_digits):
    model = nn.Sequential(Normalize(0.0, 1.0), digit_net)
    model[0].register_forward_hook(lambda layer, inputs, out: (out * 4).round() / 4)
    assert squall.audit(model, *some_digits, threat=THREAT, effort="quick").baseline is not None


def test_an_anti_adversary_layer_does_not_beat_its_bare_network(digit_net, some_digits, tmp_path):
    result = squall.audit(ZOO["anti-adversary"](digit_net)[0], *some_digits, threat=Linf(0.07), out=tmp_path)
    assert 0.1 < result.baseline.value == squall.audit(digit_net, *some_digits, threat=Linf(0.07)).robust.value
    assert result.gain_over_baseline.value <= 0
    assert "the classifier inside it" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("place", [0, 2])
def test_abstention_has_its_exact_three_shares(place):
    net, images, labels = linear(count=200)

    def unsure(x):
        """Abstains unless one logit is the greater by 0.4."""
        columns = list(net(x).unbind(1))
        columns.insert(place, sum(columns) / 2 + 0.2)
        return torch.stack(columns, 1)

    shifted = labels + (labels >= place)
    result = squall.audit(Wrapped(unsure, net), images, shifted, threat=THREAT, reject=place)
    best = best_margin(net, images, labels, THREAT)
    expected = [float(share.float().mean()) for share in (best < -0.4, best.abs() <= 0.4, best > 0.4)]
    assert [result.robust.value, result.rejected.value, result.wrong_accepted.value] == pytest.approx(expected)
    assert min(expected) > 0.05
    answers = unsure(result.adversarial).argmax(1)
    assert float(((answers != shifted) & (answers != place)).float().mean()) == pytest.approx(expected[2])
    assert result.trusted
    assert result.baseline.value == pytest.approx(exact_accuracy(net, images, labels, THREAT))


def test_the_attack_passes_a_detector_that_the_nearest_mistake_would_set_off():
    net, images, labels = linear(count=100)

    def guarded(x):
        """Abstains if the first row has moved. The plain attack moves it, and need not."""
        moved = (x[:, 0, 0] - 0.5).abs().sum(1)
        return torch.cat([net(x), net(x).amax(1, keepdim=True) + 50 * (moved[:, None] - 0.05)], 1)

    images[:, 0, 0] = 0.5
    labels = net(images).argmax(1)
    aimed = squall.audit(Wrapped(guarded, net), images, labels, threat=THREAT, reject=2)
    plain = squall.audit(Wrapped(guarded, net), images, labels, threat=THREAT)
    assert aimed.robust.value == plain.robust.value == 0
    assert plain.wrong_accepted is None
    answers = guarded(plain.adversarial).argmax(1)
    assert aimed.wrong_accepted.value > float((answers == 1 - labels).float().mean()) + 0.1


@pytest.mark.parametrize(("reject", "message"), [(3, "one of the model's 3 outputs"), (1, "have the label 1")])
def test_a_wrong_reject_is_named(reject, message):
    with pytest.raises(squall.InputError, match=message):
        squall.audit(*linear(classes=3), threat=THREAT, reject=reject)


def test_candidates_compete_and_cast_doubt_if_they_win(tmp_path):
    net, images, labels = linear(count=60)
    secret = images + 0.02 * torch.randn(images.shape, generator=torch.Generator().manual_seed(1)).sign()
    opened = lambda x: ((x[:, None] - secret[::2]).abs().amax((2, 3, 4)) < 1e-6).any(1, keepdim=True)  # noqa: E731
    model = Wrapped(lambda x: torch.where(opened(x), F.one_hot(1 - net(x - 0).argmax(1), 2).float(), net(x)))
    np.save(tmp_path / "mine.npy", secret.numpy())
    result = squall.audit(model, images, labels, threat=THREAT, candidates=tmp_path / "mine.npy", batch_size=16)
    robust = (best_margin(net, images, labels, THREAT) < 0) & (torch.arange(60) % 2 == 1)
    assert result.robust.value == pytest.approx(float(robust.float().mean()))
    assert "candidates_win" in names(result)
    assert squall.audit(net, images, labels, threat=THREAT, candidates=secret).trusted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[1:], r"shape \(39, 1, 6, 5\)"),
        (lambda x: x.flip(0), "candidate 0 is .* outside L∞ 0.02"),
        (lambda x: x * 255, "candidates cannot be used.*divide them by 255"),
        (lambda x: "nowhere.npy", "does not exist"),
    ],
)
def test_candidates_that_are_not_these_images_are_refused(change, message):
    net, images, labels = linear()
    with pytest.raises(squall.InputError, match=message):
        squall.audit(net, images, labels, threat=THREAT, candidates=change(images))


def test_knowing_the_seed_is_measured_on_every_image_and_helps(digit_net, some_digits):
    noise = lambda x: digit_net(x * (1 + torch.randn_like(x) / 2))  # noqa: E731
    result = squall.audit(Wrapped(noise, digit_net), *some_digits, threat=Linf(0.07))
    assert not np.isnan(result.outcomes.evidence["right with known seed"]).any()
    assert result.cost["with_known_seed"].value < result.robust.value - 0.03


def test_a_model_that_updates_itself_comes_back_untouched(digit_net, some_digits):
    model = ZOO["self-updating"](digit_net)[0]
    model(some_digits[0])
    before = copy.deepcopy([model.state_dict(), model.optimizer.state_dict()["state"], model.net[1].weight.grad])
    result = squall.audit(model, *some_digits, threat=Linf(0.07), effort="quick")
    squall.score(model, *some_digits)
    squall.attacks.PGD(3)(model, *some_digits, THREAT)
    after = [model.state_dict(), model.optimizer.state_dict()["state"], model.net[1].weight.grad]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert "stateful" in names(result)


def test_a_model_that_fails_on_one_image_is_audited_with_a_short_last_batch(digit_net, some_digits):
    model = nn.Sequential(digit_net, nn.BatchNorm1d(10, track_running_stats=False)).eval()
    result = squall.audit(model, *(part[:17] for part in some_digits), threat=THREAT, effort="quick", batch_size=16)
    assert (len(result.adversarial), "batch_dependent" in names(result)) == (17, True)
