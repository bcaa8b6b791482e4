"""Finding the classifiers inside a defence. An expert attacks those first, and a reviewer asks how they do alone."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from squall.attacks.gradients import Backprop
from squall.attacks.task import Task
from squall.core.threats import cosines
from squall.losses import soft_margin
from squall.nets.normalize import Normalize
from squall.runtime.calling import Model, UserModel, attempt
from squall.runtime.outputs import chosen
from squall.runtime.seeding import replaying

# A defence may call one of several classifiers at random. This many calls meet each of three, nine times in ten.
CALLS = 10
# An ensemble may have hundreds of members, and an attack on a few transfers nearly as well.
MOST_CLASSIFIERS = 8
# Normalisation divides by about a quarter. A gain within this of 1 is the defence's own doing.
PLAIN_GAIN = 0.5
# The steps along the gradient, in radii, at which a model is compared with the classifier inside it.
SHARES = (1 / 3, 2 / 3, 1)


class InnerClassifier(nn.Module):
    """`net` with the normalisation and size that the defence gives it, and with an output `reject` that never wins."""

    def __init__(self, net: nn.Module, scale: Tensor, shift: Tensor, size: Any, reject: int | None) -> None:
        super().__init__()
        self.net, self.scale, self.shift, self.size, self.reject = net, scale, shift, size, reject

    def forward(self, images: Tensor) -> Tensor:
        images = images if self.size is None else F.interpolate(images, self.size, mode="bilinear")
        logits = chosen(self.net(images * self.scale.to(images.dtype) + self.shift.to(images.dtype)), self.net)
        if self.reject is None:
            return logits
        lowest = logits.detach().amin(1, keepdim=True) - 1
        return torch.cat([logits[:, : self.reject], lowest, logits[:, self.reject :]], 1)


class MeanLogits(nn.ModuleList):
    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([member(images) for member in self]).mean(0)


@torch.no_grad()
def inner_classifiers(model: UserModel, task: Task, reject: int | None) -> list[InnerClassifier]:
    """The most accurate on the task's images first. Empty if there is none, or the model is nothing more than it."""
    black, white = (classifier_inputs(model, torch.full_like(task.images, level), reject) for level in (0, 1))
    if len(black) == 1 and only_normalizes(model.module, *black):
        return []
    found: list[tuple[float, InnerClassifier]] = []
    for net in [net for net in black if net in white][:MOST_CLASSIFIERS]:
        # The median holds under noise, padding and warps, so it shows just the normalisation.
        shift, light = (channel_medians(inputs[net][0]) for inputs in (black, white))
        scale = light - shift
        if (scale - 1).abs().max() < PLAIN_GAIN or not (scale > 0).all():
            scale, shift = torch.ones_like(scale), torch.zeros_like(shift)
        size, outputs = black[net][0][0].shape[2:], black[net][1]
        sizes = [None] if size == task.images.shape[2:] else [None, size]
        lacking = reject if outputs < model.classes else None
        forms = [InnerClassifier(as_network(net), scale, shift, size, lacking) for size in sizes]
        scored = [(attempt(partial(accuracy, partial(model.call, form), task)), form) for form in forms]
        working = [(score, form) for score, form in scored if not isinstance(score, Exception)]
        found += sorted(working, key=lambda pair: -pair[0])[:1]
    ranked = [form for _, form in sorted(found, key=lambda pair: -pair[0])]
    if len(ranked) == 1 and attempt(lambda: same_function(model, partial(model.call, ranked[0]), task)) is True:
        return []
    return ranked


def classifier_inputs(
    model: UserModel, images: Tensor, reject: int | None
) -> dict[nn.Module, tuple[list[Tensor], int]]:
    """The innermost modules that take images and give logits, each with its inputs and its number of outputs."""
    found: dict[nn.Module, tuple[list[Tensor], int]] = {}
    counts = (model.classes, model.classes - (reject is not None))

    unused = {module for module in model.module.modules() if isinstance(module, nn.Linear)}
    has_heads = bool(unused)

    def note(module: nn.Module, inputs: tuple[Any, ...], out: Any) -> None:
        unused.discard(module)
        takes_images = inputs and isinstance(inputs[0], Tensor) and inputs[0].ndim == 4
        if not (takes_images and inputs[0].shape[1] == images.shape[1] and has_weights(module)):
            return
        out = attempt(partial(chosen, out, module))
        if isinstance(out, Tensor) and out.ndim == 2 and out.shape[1] in counts:
            found.setdefault(module, ([], out.shape[1]))[0].append(inputs[0].detach())

    with register_module_forward_hook(note):
        for _ in range(CALLS if model.random else 1):
            attempt(partial(model, images))
            if has_heads and not unused:
                break
        if found.keys() <= {model.module} and not isinstance(model.module, nn.Sequential):
            # A defence that calls `net.forward` passes by the hook.
            for child in model.module.children():
                for part in child if isinstance(child, nn.ModuleList) else [child]:
                    attempt(partial(model.call, part, images))
    holders = {module for module in found if any(part in found for part in module.modules() if part is not module)}
    if len(found) > 1 or not isinstance(model.module, nn.Sequential):
        holders.add(model.module)
    return {module: seen for module, seen in found.items() if module not in holders}


def only_normalizes(model: nn.Module, net: nn.Module) -> bool:
    """Whether `model` is `net` behind Squall's own normalisation, as a library's network is. No call need show it."""
    if type(model) is not nn.Sequential or len(model) != 2 or type(model[0]) is not Normalize or model[1] is not net:
        return False
    changed = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks", "forward")
    return not any(vars(part).get(name) for part in (model, model[0]) for name in changed)


def as_network(module: nn.Module) -> nn.Module:
    """Of a flat Sequential, only the layers that a network has: from its first weights to its last.

    Layers in front of them stay if they are torch's own or hold buffers, as Flatten and a normalisation do.
    """
    if type(module) is not nn.Sequential:
        return module
    weighted = [place for place, layer in enumerate(module) if has_weights(layer)]
    front = [layer for layer in module[: weighted[0]] if is_torch(layer) or next(layer.buffers(), None) is not None]
    back = [layer for layer in module[weighted[-1] + 1 :] if is_torch(layer)]
    return nn.Sequential(*front, *module[weighted[0] : weighted[-1] + 1], *back)


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_torch(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.")


def channel_medians(inputs: list[Tensor]) -> Tensor:
    return torch.cat([each.transpose(0, 1).flatten(1) for each in inputs], 1).median(1).values.view(1, -1, 1, 1)


def accuracy(model: Model, task: Task) -> float:
    return float((model(task.images).argmax(1) == task.labels).float().mean())


def same_function(first: Model, second: Model, task: Task) -> bool:
    """On the images, and on the way to adversarial ones: a defence may act only near the boundary."""
    if not agree(first, second, task.images, task.labels):
        return False
    attacked = Backprop(second, soft_margin)(task.images, task.labels).gradient
    steps = (share * task.threat.radius * task.threat.direction(attacked) for share in SHARES)
    return all(
        agree(first, second, task.threat.project(task.images + step, task.images), task.labels) for step in steps
    )


def agree(first: Model, second: Model, points: Tensor, labels: Tensor) -> bool:
    """Whether they give the same logits and gradient under one draw."""
    one, other = (replaying(0, Backprop(model, soft_margin))(points, labels) for model in (first, second))
    same_gradient = (cosines(one.gradient, other.gradient) > 0.999) | (one.gradient == other.gradient).flatten(1).all(1)
    return bool((one.logits - other.logits).abs().max() <= 1e-3 * one.logits.std() and same_gradient.all())
