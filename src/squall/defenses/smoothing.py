"""Gaussian smoothing, with the prediction and certificate of Cohen, Rosenfeld and Kolter (2019)."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from scipy import special
from torch import Tensor, nn

from squall.core.validation import as_images, at_least, positive
from squall.runtime.calling import device_and_dtype
from squall.runtime.memory import batch_size
from squall.runtime.randomness import randomness
from squall.runtime.state import restoring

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
        return self.model(images + self.sigma * torch.randn_like(images))

    def predict(self, images: Any, draws: int = 1000, alpha: float = 0.001) -> Tensor:
        """The class that wins the vote, `(N,)`, or -1 where `draws` cannot tell. Wrong with chance at most `alpha`."""
        check_alpha(alpha)
        counts, classes = self.votes(images, draws).topk(2)
        first, second = counts.numpy().T
        clear = torch.from_numpy(2 * special.bdtr(second, first + second, 0.5) <= alpha)
        return torch.where(clear, classes[:, 0], ABSTAIN)

    def certify(self, images: Any, draws: int = 100_000, alpha: float = 0.001, choice_draws: int = 100) -> Certificate:
        """Choose each class on `choice_draws` and bound its chance on `draws` fresh ones, at confidence 1 - `alpha`."""
        check_alpha(alpha)
        at_least(1, draws=draws, choice_draws=choice_draws)
        classes = self.votes(images, choice_draws).argmax(1)
        wins = self.votes(images, draws).gather(1, classes[:, None])[:, 0].numpy()
        bound = torch.from_numpy(special.betaincinv(wins, draws - wins + 1, alpha)).nan_to_num(0.0)
        sure = bound >= 0.5
        return Certificate(classes.where(sure, ABSTAIN), (self.sigma * torch.special.ndtri(bound)).where(sure, 0.0))

    def votes(self, images: Any, draws: int) -> Tensor:
        """How often each class wins, `(N, classes)`, on the CPU."""
        at_least(1, draws=draws)
        images = as_images(images)
        images = images.to(*device_and_dtype(self, images))
        size = batch_size(images)
        with restoring(self), torch.no_grad():
            # Copies in one batch would share a draw of the model's own noise, and the bounds need independent votes.
            plain = randomness(self.model, images[:2]) != "fresh"
            counts = []
            for batch in images.split(size):
                groups = torch.arange(draws).split(size // len(batch) if plain else 1)
                counts.append(sum(self.count_votes(batch, len(copies)) for copies in groups))
        return torch.cat(counts).cpu()  # type: ignore[arg-type]

    def count_votes(self, images: Tensor, copies: int) -> Tensor:
        logits = self(images.repeat(copies, 1, 1, 1))
        return F.one_hot(logits.argmax(1), logits.shape[1]).view(copies, len(images), -1).sum(0)

    def extra_repr(self) -> str:
        return f"sigma={self.sigma}"


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha!r} is a chance of error; give a number between 0 and 1, such as 0.001")
