"""The other tools, each as a function from a model, images, labels and a radius to adversarial images.

pip install pyautoattack foolbox adversarial-robustness-toolbox && pip install --no-deps torchattacks
"""

import logging

import torch
from torch import Tensor, nn

from squall.data import open_data
from squall.models.attributes import opened

logging.getLogger("auto-attack").setLevel(logging.ERROR)


def sample(data: str, count: int, device: str, model: nn.Module | None = None) -> tuple[Tensor, Tensor]:
    """The first `count` test images and their labels, at the size that `model` takes."""
    images = open_data(data, "test") if model is None else opened(data, model)
    return images.load(range(count)).to(device), images.labels[:count].to(device)


def autoattack(model: nn.Module, images: Tensor, labels: Tensor, eps: float, version: str) -> Tensor:
    from pyautoattack import AutoAttack

    attack = AutoAttack(model, norm="Linf", eps=eps, version=version, device=images.device, seed=0)
    return attack.run_standard_evaluation(images, labels)[0]


def eot_pgd(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """PGD with 50 steps of 20 draws."""
    import torchattacks

    return torchattacks.EOTPGD(model, eps=eps, alpha=eps / 4, steps=50, eot_iter=20)(images, labels)


def art_classifier(model: nn.Module, images: Tensor) -> object:
    from art.estimators.classification import PyTorchClassifier

    kind = "gpu" if images.is_cuda else "cpu"
    return PyTorchClassifier(model, nn.CrossEntropyLoss(), images.shape[1:], 10, clip_values=(0, 1), device_type=kind)


def art(name: str, model: nn.Module, images: Tensor, labels: Tensor, **settings: object) -> Tensor:
    """One of ART's evasion attacks."""
    from art.attacks import evasion

    attack = getattr(evasion, name)(art_classifier(model, images), batch_size=len(images), verbose=False, **settings)
    return torch.from_numpy(attack.generate(images.cpu().numpy(), labels.cpu().numpy())).to(images)
