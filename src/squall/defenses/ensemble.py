"""Several calls of one random model, combined into one answer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from squall.checks import at_least, one_of

COMBINATIONS = ("softmax", "logits", "majority")


class Ensemble(nn.Module):
    """Calls `model` `members` times, each a call of its own, so that weight noise is drawn afresh for each.

    combine: "softmax" returns the log of the mean softmax, and "logits" the mean logits. "majority" returns the vote
    counts plus the mean softmax, which breaks ties without favouring a class; its gradient is that of "softmax".
    """

    def __init__(self, model: nn.Module, members: int = 13, combine: str = "softmax") -> None:
        super().__init__()
        at_least(1, members=members)
        one_of(COMBINATIONS, combine=combine)
        self.model, self.members, self.combine = model, members, combine
        self.training = model.training

    def forward(self, images: Tensor) -> Tensor:
        logits = torch.stack([self.model(images) for _ in range(self.members)])
        if self.combine == "logits":
            return logits.mean(0)
        soft = logits.log_softmax(2).logsumexp(0) - math.log(self.members)
        if self.combine == "softmax":
            return soft
        votes = F.one_hot(logits.argmax(2), logits.shape[2]).sum(0)
        # Halved, the tie-break stays below one vote even where a softmax rounds to 1.
        finite = soft.clamp_min(torch.finfo(soft.dtype).min)
        return votes + soft.detach().exp() / 2 + (finite - finite.detach())

    def extra_repr(self) -> str:
        return f"members={self.members}, combine={self.combine!r}"
