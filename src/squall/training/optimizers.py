"""The optimisers, their weight decay, and the learning rate at each point of a run."""

import torch
from torch import nn
from torch.optim import Optimizer

from squall.attacks.rules import cosine
from squall.core.errors import InputError
from squall.defenses.noise import Gaussian
from squall.training.recipe import Recipe

TRIANGLE_PEAK = 0.4


def decay_groups(model: nn.Module, recipe: Recipe) -> list[dict]:
    """The trainable parameters by weight decay: none on the noise's diagonal, and `factor_decay` more on its V."""
    special: dict[nn.Parameter | None, float] = {}
    for noise in model.modules():
        if isinstance(noise, Gaussian):
            special |= {noise.diagonal: 0.0, noise.factor: recipe.weight_decay + recipe.factor_decay}
    groups: dict[float, list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            groups.setdefault(special.get(parameter, recipe.weight_decay), []).append(parameter)
    if not groups:
        raise InputError("the model has no parameter that requires a gradient; call model.requires_grad_()")
    return [{"params": parameters, "weight_decay": decay} for decay, parameters in groups.items()]


def make_optimizer(model: nn.Module, recipe: Recipe) -> Optimizer:
    groups = decay_groups(model, recipe)
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, recipe.lr, recipe.momentum, nesterov=recipe.nesterov and recipe.momentum > 0)
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(groups, recipe.lr)
    from timm.optim import Lookahead  # timm takes seconds to import, and only Ranger needs it

    rectified = torch.optim.RAdam(groups, recipe.lr, betas=(0.95, 0.999), eps=1e-5, decoupled_weight_decay=True)
    return Lookahead(rectified, alpha=0.5, k=6)


def learning_rate(recipe: Recipe, progress: float) -> float:
    """The rate after this share of the run, so that a change of `epochs` rescales the whole schedule."""
    if recipe.schedule == "cosine":
        return recipe.lr * cosine(progress)
    if recipe.schedule == "triangle":
        return recipe.lr * min(progress / TRIANGLE_PEAK, (1 - progress) / (1 - TRIANGLE_PEAK))
    return recipe.lr * recipe.drop_factor ** sum(progress >= drop for drop in recipe.drops)
