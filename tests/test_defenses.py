from itertools import cycle

import pytest
import torch
from toys import Wrapped, coin_model, linear

import squall
from squall.runtime.seeding import seeded

ANSWERS = torch.tensor([[[1.0, 0.9, 0]], [[1.0, 0.9, 0]], [[0, 9.0, 0]]])


def combined(combine):
    answers = cycle(ANSWERS)
    return squall.Ensemble(Wrapped(lambda x: next(answers)), 3, combine)(torch.zeros(1, 1, 1, 1))


def test_an_ensemble_combines_as_it_says():
    assert torch.allclose(combined("softmax"), ANSWERS.softmax(2).mean(0).log())
    assert torch.allclose(combined("logits"), ANSWERS.mean(0))
    assert [int(combined(combine).argmax()) for combine in ("softmax", "majority")] == [1, 0]


def test_members_do_not_share_a_draw():
    images, labels = torch.zeros(8, 1, 2, 2), torch.zeros(8, dtype=torch.long)
    found = squall.score(squall.Ensemble(coin_model(0.7, shared=True), 5, "majority"), images, labels, draws=1000)
    assert found.value == pytest.approx(0.837, abs=0.04)


@pytest.mark.parametrize("combine", ["softmax", "logits", "majority"])
def test_an_ensemble_is_attacked_as_deployed(combine):
    model, images, labels = linear()
    single, threat = squall.Smoothing(model, 0.05), squall.Linf(0.02)
    result = squall.audit(squall.Ensemble(single, 3, combine), images, labels, threat=threat)
    best = squall.attacks.FGSM(loss=squall.losses.margin)(model, images, labels, threat)
    assert result.trusted
    assert result.robust.value == pytest.approx(
        squall.score(squall.Ensemble(single, 3, combine), best, labels, draws=200).value, abs=0.03
    )


def test_a_certificate_approaches_a_linear_models_true_distance_from_below():
    model, images, labels = linear(count=12)
    distance = -squall.losses.margin(model(images), labels) / model[1].weight.diff(dim=0).norm()
    with seeded(0):
        classes, radii = squall.Smoothing(model, 0.2).certify(images, draws=20_000)
    sure = classes >= 0
    assert torch.equal(classes[sure], labels[sure])
    assert (radii <= distance).all()
    assert (radii >= distance - 0.03).all()


def test_smoothing_abstains_on_a_tie_even_when_a_batch_shares_its_draw():
    images = torch.zeros(2, 1, 2, 2)
    with seeded(0):
        assert squall.Smoothing(coin_model(0.5, shared=True)).predict(images, 300).tolist() == [-1, -1]
        assert squall.Smoothing(coin_model(0.8)).predict(images, 300).tolist() == [0, 0]
        assert squall.Smoothing(coin_model(0.5)).certify(images, 300).radii.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model: squall.Ensemble(model, 0), "members=0"),
        (lambda model: squall.Ensemble(model, 3, "vote"), "choose from softmax"),
        (lambda model: squall.Smoothing(model, -1), "sigma=-1"),
        (lambda model: squall.Smoothing(model).predict(torch.zeros(1, 1, 2, 2), alpha=95), "alpha=95"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(squall.InputError, match=message):
        build(coin_model(0.5))
