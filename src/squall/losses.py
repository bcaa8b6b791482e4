"""What an attack maximises: from logits `(N, classes)` and labels `(N,)` to one number an image."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]


def pick(logits: Tensor, labels: Tensor) -> Tensor:
    """Each image's logit for its label."""
    return logits.gather(1, labels[:, None])[:, 0]


def without_label(logits: Tensor, labels: Tensor) -> Tensor:
    """The logits with each image's label ruled out."""
    return logits.scatter(1, labels[:, None], -torch.inf)


def log_mean_softmax(logits: Tensor) -> Tensor:
    """Several calls' logits `(draws, N, classes)`, pooled into one `(N, classes)`."""
    return logits.log_softmax(2).logsumexp(0) - math.log(len(logits))


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The negative log probability of the label."""
    return F.cross_entropy(logits, labels, reduction="none")


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The highest wrong logit less the label's. Positive means misclassified."""
    return without_label(logits, labels).amax(1) - pick(logits, labels)


def soft_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The log odds against the label. It has cross-entropy's direction, but its gradient never vanishes."""
    return without_label(logits, labels).logsumexp(1) - pick(logits, labels)


def dlr(logits: Tensor, labels: Tensor) -> Tensor:
    """The margin over the gap from the first to the third logit (Croce and Hein); the margin for two classes."""
    if logits.shape[1] < 3:
        return margin(logits, labels)
    top = logits.topk(3).values
    return margin(logits, labels) / (top[:, 0] - top[:, 2] + 1e-12).nan_to_num(posinf=1.0)  # all but two ruled out


def toward(loss: Loss) -> Loss:
    """The targeted form of `loss`: it takes targets in place of labels, and rises as they win."""
    return lambda logits, targets: -loss(logits, targets)


LOSSES: dict[str, Loss] = {loss.__name__: loss for loss in (cross_entropy, margin, soft_margin, dlr)}
