"""The weights that a run starts from, where they are given."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from squall.runtime.identity import Parts, module_parts, weights_digest

# Initialisers draw from a uniform or a normal distribution, whose kurtosis is at most 3, around a mean of zero. A
# tensor may miss those by this many standard errors, which leaves room for a thousand layers.
ERRORS = 5


@dataclass(frozen=True)
class Start:
    """The digest of the `weights`, the other `parts` of the network, and whether it looks `untrained`."""

    weights: str
    parts: Parts
    untrained: bool

    @classmethod
    def of(cls, net: nn.Module) -> "Start":
        weights = [tensor.detach() for tensor in net.parameters() if not nn.parameter.is_lazy(tensor)]
        counts = (count for name, count in net.named_buffers() if name.endswith("num_batches_tracked"))
        untrained = not any(counts) and all(map(looks_drawn, weights))
        lazy = len(weights) < len(list(net.parameters()))
        return cls("" if lazy else weights_digest(net), module_parts(net), untrained)


def looks_drawn(weights: Tensor) -> bool:
    values, root = weights.flatten().double(), weights.numel() ** 0.5
    if (values == values[0]).all():
        return True
    scale = values.square().mean().sqrt()
    kurtosis = torch.mean((values / scale) ** 4)
    return bool(values.mean().abs() <= ERRORS * scale / root and kurtosis <= 3 + ERRORS * 24**0.5 / root)
