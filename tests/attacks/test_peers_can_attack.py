"""Squall's defences are plain modules, and other libraries' random transforms are plain subjects."""

import pytest
import torch
from torch import nn
from torchvision.transforms import v2

import squall
from squall.runtime.seeding import seeded


def foolbox_pgd(model, images, labels):
    foolbox = pytest.importorskip("foolbox")
    boxed = foolbox.PyTorchModel(model, (0, 1), device="cpu")
    return foolbox.attacks.LinfPGD(rel_stepsize=0.2, steps=20)(boxed, images, labels, epsilons=0.2)[1]


def torchattacks_pgd(model, images, labels):
    return pytest.importorskip("torchattacks").PGD(model, eps=0.2, alpha=0.04, steps=20)(images, labels)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("attack", [foolbox_pgd, torchattacks_pgd])
def test_other_tools_attack_a_squall_defence_unchanged(attack, digit_net, some_digits):
    images, labels = some_digits
    with seeded(0):
        defended = squall.Ensemble(nn.Sequential(squall.Barrage(1), squall.inject_noise(digit_net)), 2).eval()
        adversarial = attack(defended, images, labels)
    assert squall.score(defended, adversarial, labels).value < squall.score(defended, images, labels).value - 0.3


@pytest.mark.parametrize(
    "transform",
    [
        lambda: v2.RandomAffine(10, interpolation=v2.InterpolationMode.BILINEAR),
        lambda: pytest.importorskip("kornia").augmentation.RandomAffine(10, p=1.0),
    ],
    ids=["torchvision", "kornia"],
)
def test_another_librarys_transform_is_audited(transform, digit_net, some_digits):
    result = squall.audit(nn.Sequential(transform(), digit_net).eval(), *some_digits, threat=squall.Linf(0.2))
    assert result.random
    assert result.trusted
    assert result.robust.value < 0.15 < 0.85 < result.clean.value
    assert not torch.equal(result.adversarial, some_digits[0])
