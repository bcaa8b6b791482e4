"""What counts as success for the attacker."""

from dataclasses import dataclass, field
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from squall import losses


@dataclass(frozen=True)
class Goal:
    """Any answer but the label. With `among`, only those outputs can be the answer."""

    # False where the attack is given target classes in place of the labels.
    of_labels: ClassVar[bool] = True
    among: tuple[int, ...] | None = field(default=None, kw_only=True)

    def aim(self, loss: losses.Loss) -> losses.Loss:
        """`loss`, which rises as the label loses, in the form that rises toward this goal."""
        aimed = self.turn(loss)
        return aimed if self.among is None else lambda logits, labels: aimed(self.restricted(logits), labels)

    def turn(self, loss: losses.Loss) -> losses.Loss:
        return loss

    def restricted(self, logits: Tensor) -> Tensor:
        """`logits`, with the outputs that cannot be the answer ruled out."""
        return (
            logits
            if self.among is None
            else logits.masked_fill(ruled_out(self.among, logits.shape[-1], logits.device), -torch.inf)
        )

    def answer(self, logits: Tensor) -> Tensor:
        return self.restricted(logits).argmax(-1)

    def margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Positive where the goal is reached, `(N,)`."""
        return self.aim(losses.margin)(logits, labels)

    def wrong_classes(self, logits: Tensor, labels: Tensor, count: int) -> Tensor:
        """The likeliest classes, at most `count`, that would each reach the goal: `(N, count)`, the likeliest first."""
        count = min(count, len(self.among or logits[0]) - 1)
        return losses.without_label(self.restricted(logits), labels).topk(count).indices


@cache
def ruled_out(among: tuple[int, ...], outputs: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return ~torch.isin(torch.arange(outputs), torch.tensor(among)).to(device)


@dataclass(frozen=True)
class Targeted(Goal):
    """One target class for each image. The targets take the place of the labels."""

    of_labels = False

    def turn(self, loss: losses.Loss) -> losses.Loss:
        return losses.toward(loss)

    def wrong_classes(self, logits: Tensor, labels: Tensor, count: int) -> Tensor:
        return labels[:, None][:, :0]


@dataclass(frozen=True)
class WrongAccepted(Goal):
    """Any answer but the label and the output `reject`, which means that the model abstains."""

    reject: int

    def turn(self, loss: losses.Loss) -> losses.Loss:
        def against_both(logits: Tensor, labels: Tensor) -> Tensor:
            stronger = torch.maximum(losses.pick(logits, labels), logits[:, self.reject])
            merged = logits.scatter(1, labels[:, None], stronger[:, None])
            return loss(self.without_reject(merged), labels - (labels > self.reject).long())

        return against_both

    def wrong_classes(self, logits: Tensor, labels: Tensor, count: int) -> Tensor:
        others = tuple(number for number in self.among or range(logits.shape[1]) if number != self.reject)
        return Goal(among=others).wrong_classes(logits, labels, count)

    def without_reject(self, logits: Tensor) -> Tensor:
        return torch.cat([logits[:, : self.reject], logits[:, self.reject + 1 :]], 1)
