"""Gaussian smoothing, with the prediction and certificate of Cohen, Rosenfeld and Kolter (2019)."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from scipy import special
from torch import Tensor, nn

from squall.core.errors import InputError
from squall.core.validation import as_images, at_least, positive
from squall.runtime.calling import user_model
from squall.runtime.entropy import drawing_device, gaussian_like, secret_generator
from squall.runtime.memory import batch_size
from squall.runtime.seeding import fresh_seed

ABSTAIN = -1


class Certificate(NamedTuple):
    """Each image's class, or -1 to abstain, and the L2 radius within which the smoothed vote keeps it."""

    classes: Tensor
    radii: Tensor


class Smoothing(nn.Module):
    """`model` behind unclipped Gaussian noise of deviation `sigma`. A call is one draw; `predict` is the vote."""

    def __init__(self, model: nn.Module, sigma: float = 0.25) -> None:
        super().__init__()
        positive(sigma=sigma)
        self.model, self.sigma = model, sigma
        self.training = model.training

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images + self.sigma * gaussian_like(images))

    def predict(self, images: Any, draws: int = 1000, alpha: float = 0.001) -> Tensor:
        """The class that wins the vote, `(N,)`, or -1 where `draws` cannot tell. Wrong with chance at most `alpha`."""
        check_draws(draws, alpha, sides=2)
        counts, classes = self.votes(images, draws).topk(2)
        first, second = counts.numpy().T
        clear = torch.from_numpy(2 * special.bdtr(second, first + second, 0.5) <= alpha)
        return torch.where(clear, classes[:, 0], ABSTAIN)

    def certify(self, images: Any, draws: int = 100_000, alpha: float = 0.001, choice_draws: int = 100) -> Certificate:
        """Choose each class on `choice_draws` and bound its chance on `draws` fresh ones, at confidence 1 - `alpha`."""
        check_draws(draws, alpha, sides=1)
        at_least(1, choice_draws=choice_draws)
        classes = self.votes(images, choice_draws).argmax(1)
        wins = self.votes(images, draws).gather(1, classes[:, None])[:, 0].numpy()
        bound = torch.from_numpy(special.betaincinv(wins, draws - wins + 1, alpha)).nan_to_num(0.0)
        sure = bound >= 0.5
        return Certificate(classes.where(sure, ABSTAIN), (self.sigma * torch.special.ndtri(bound)).where(sure, 0.0))

    def votes(self, images: Any, draws: int) -> Tensor:
        """How often each class wins, `(N, classes)`, on the CPU."""
        at_least(1, draws=draws)
        images, counts = as_images(images), []
        with user_model(self.model, images[:2]) as model, torch.no_grad():
            images = images.to(model.device, model.dtype)
            # A generator of its own, which a model that reseeds torch cannot make repeat its noise.
            device = drawing_device(model.device)
            generator = secret_generator(device) or torch.Generator(device).manual_seed(fresh_seed())
            for batch in images.split(size := batch_size(images)):
                # Copies in one batch could share the model's own draw, and the bounds need independent votes.
                copies = size // len(batch) if model.randomness == "none" else 1
                votes = torch.zeros(len(batch), model.classes, dtype=torch.long, device=model.device)
                for group in torch.arange(draws).split(copies):
                    noise = batch.new_empty(len(group), *batch.shape, device=device)
                    noise = noise.normal_(0, self.sigma, generator=generator).to(batch)
                    classes = model((batch + noise).flatten(0, 1)).argmax(1)
                    votes += F.one_hot(classes, model.classes).view(len(group), len(batch), -1).sum(0)
                counts.append(votes)
        return torch.cat(counts).cpu()

    def extra_repr(self) -> str:
        return f"sigma={self.sigma}"


def check_draws(draws: int, alpha: float, sides: int) -> None:
    """Refuse so few draws that even a unanimous vote would not pass a test with this many sides."""
    at_least(1, draws=draws)
    if not 0 < alpha < 1:
        raise InputError(f"alpha={alpha!r} is a chance of error; give a number between 0 and 1, such as 0.001")
    if draws < (least := math.ceil(math.log2(sides / alpha))):
        raise InputError(
            f"draws={draws} would abstain on every image at alpha={alpha}; give {least} or, better, far more"
        )
