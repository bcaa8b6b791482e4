"""Gradient sources that differentiate the model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from squall.attacks.loop import Reading
from squall.attacks.repairs import through
from squall.losses import Loss
from squall.runtime.calling import Model
from squall.runtime.recompute import recorded


@dataclass(frozen=True)
class Backprop:
    """The mean gradient of `loss` over fresh draws (expectation over transformation, EoT).

    Each draw is a call of its own, since copies of an image in one batch would share a draw of weight noise. Memory
    therefore does not grow with `draws`. A gradient that is missing or not finite reads as zero.
    """

    model: Model
    loss: Loss
    draws: int = 1

    def __call__(self, points: Tensor, labels: Tensor) -> Reading:
        total = self.once(points, labels)
        for _ in range(self.draws - 1):
            total = Reading(*map(torch.add, total, self.once(points, labels)))
        return total if self.draws == 1 else Reading(*(part / self.draws for part in total))

    def once(self, points: Tensor, labels: Tensor) -> Reading:
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            logits = recorded(self.model, points)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            loss = self.loss(logits, labels)
            gradient = input_gradient(loss, points)
        return Reading(loss.detach(), gradient.contiguous().nan_to_num(0.0, 0.0, 0.0), logits.detach())


class OfMeanLogits:
    """The gradient of `loss` at the mean logits of `draws` calls, for attacks on a model's typical answer.

    The loss is linearised at the previous reading's mean, so that no draw's graph has to wait for the others.
    """

    def __init__(self, model: Model, loss: Loss, draws: int) -> None:
        self.model, self.loss, self.draws = model, loss, draws
        self.mean: Tensor | None = None

    def __call__(self, points: Tensor, labels: Tensor) -> Reading:
        if self.mean is None or len(self.mean) != len(points):
            self.mean = Query(self.model, self.loss, self.draws)(points, labels).logits
        slope = Backprop(lambda logits: logits, self.loss)(self.mean, labels).gradient
        reading = Backprop(self.model, lambda logits, _: (logits * slope).sum(1), self.draws)(points, labels)
        self.mean = reading.logits
        return reading._replace(loss=self.loss(reading.logits, labels))


class Query(Backprop):
    """Reads the loss and the logits alone. The gradient is left at zero."""

    @torch.no_grad()
    def once(self, points: Tensor, labels: Tensor) -> Reading:
        logits = self.model(points)
        return Reading(self.loss(logits, labels), points.new_zeros(len(points), 1, 1, 1), logits)


def jittered(model: Model, sigma: float) -> Model:
    """`model` behind Gaussian input noise. Its mean gradient is smooth where the model's own is jagged."""
    return lambda images: model((images + sigma * torch.randn_like(images)).clamp(0, 1))


def without_gradient(model: Model) -> Model:
    """For a model whose backward pass fails. Its gradient reads as zero."""
    return torch.no_grad()(lambda images: model(images.detach()))


def with_surrogate(model: Model, surrogate: Model) -> Model:
    """The model's logits, with the surrogate's gradient."""

    def call(images: Tensor) -> Tensor:
        with torch.no_grad():
            logits = model(images.detach())
        return through(logits, surrogate(images)) if images.requires_grad else logits

    return call


def input_gradient(loss: Tensor, points: Tensor) -> Tensor:
    """The gradient of the summed loss at `points`, or zeros where no gradient reaches them."""
    if not loss.requires_grad:
        return torch.zeros_like(points)
    return torch.autograd.grad(loss.sum(), points, materialize_grads=True)[0]
