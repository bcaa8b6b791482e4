"""Several calls of one random model, combined into one answer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from squall.core.validation import at_least, one_of
from squall.losses import log_mean_softmax
from squall.runtime.outputs import as_logits

COMBINATIONS = ("softmax", "logits", "majority")
# How far the most voted class is raised above the others, in log probability. It need only survive rounding.
VOTE_MARGIN = 0.1


class Ensemble(nn.Module):
    """Calls `model` `members` times, each a call of its own, so that weight noise is drawn afresh for each.

    Args:
        combine: "softmax" returns the log of the mean softmax, and "logits" the mean logits. "majority" returns the
            same as "softmax", but with the most voted class raised to the top, so that the answer is the vote's and has
            a gradient.
    """

    def __init__(self, model: nn.Module, members: int = 13, combine: str = "softmax") -> None:
        super().__init__()
        at_least(1, members=members)
        one_of(COMBINATIONS, combine=combine)
        self.model, self.members, self.combine = model, members, combine
        self.training = model.training

    def forward(self, images: Tensor) -> Tensor:
        logits = torch.stack([as_logits(self.model(images), self.model, images) for _ in range(self.members)])
        if self.combine == "logits":
            return logits.mean(0)
        soft = log_mean_softmax(logits)
        if self.combine == "softmax":
            return soft
        scores = soft.detach()
        votes = F.one_hot(logits.argmax(2), logits.shape[2]).sum(0)
        # Halved, the tie-break stays below one vote even where a softmax rounds to 1.
        winner = (votes + scores.float().exp() / 2).argmax(1, keepdim=True)
        lift = (scores.amax(1, keepdim=True) + VOTE_MARGIN - scores.gather(1, winner)) * (
            winner != scores.argmax(1, True)
        )
        return soft.scatter_add(1, winner, lift)

    def extra_repr(self) -> str:
        return f"members={self.members}, combine={self.combine!r}"
