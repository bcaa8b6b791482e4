"""What counts as success for the attacker."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from squall import losses


@dataclass(frozen=True)
class Goal:
    """Any answer but the label."""

    # False where the attack is given target classes in place of the labels.
    of_labels: ClassVar[bool] = True

    def aim(self, loss: losses.Loss) -> losses.Loss:
        """`loss`, which rises as the label loses, in the form that rises toward this goal."""
        return loss

    def margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Positive where the goal is reached, `(N,)`."""
        return self.aim(losses.margin)(logits, labels)

    def wrong_classes(self, logits: Tensor, labels: Tensor, count: int) -> Tensor:
        """The likeliest classes, at most `count`, that would each reach the goal: `(N, count)`, the likeliest first."""
        return losses.without_label(logits, labels).topk(min(count, logits.shape[1] - 1)).indices


@dataclass(frozen=True)
class Targeted(Goal):
    """One target class for each image. The targets take the place of the labels."""

    of_labels = False

    def aim(self, loss: losses.Loss) -> losses.Loss:
        return losses.toward(loss)

    def wrong_classes(self, logits: Tensor, labels: Tensor, count: int) -> Tensor:
        return labels[:, None][:, :0]


@dataclass(frozen=True)
class WrongAccepted(Goal):
    """Any answer but the label and the output `reject`, which means that the model abstains."""

    reject: int

    def aim(self, loss: losses.Loss) -> losses.Loss:
        def against_both(logits: Tensor, labels: Tensor) -> Tensor:
            stronger = torch.maximum(losses.pick(logits, labels), logits[:, self.reject])
            merged = logits.scatter(1, labels[:, None], stronger[:, None])
            return loss(self.without_reject(merged), labels - (labels > self.reject).long())

        return against_both

    def wrong_classes(self, logits: Tensor, labels: Tensor, count: int) -> Tensor:
        found = super().wrong_classes(self.without_reject(logits), labels - (labels > self.reject).long(), count)
        return found + (found >= self.reject).long()

    def without_reject(self, logits: Tensor) -> Tensor:
        return torch.cat([logits[:, : self.reject], logits[:, self.reject + 1 :]], 1)
