"""Gradient repairs. `register` adds one to those that every audit tries."""

from collections.abc import Sequence

from torch import Tensor

from squall.attacks.repairs.base import Repair, through, under
from squall.attacks.repairs.bridges import BRIDGE, BYPASS
from squall.attacks.repairs.denoisers import SYMMETRIC
from squall.attacks.repairs.detaching import REATTACH
from squall.attacks.repairs.first_layer import IDENTITY
from squall.attacks.repairs.gates import WARM, WARM_BACKWARD
from squall.attacks.repairs.outputs import ONE_AT_A_TIME, TAP
from squall.attacks.repairs.rounding import STRAIGHT_THROUGH
from squall.attacks.repairs.warps import WARP
from squall.runtime.calling import Model

__all__ = ["REPAIRS", "Repair", "register", "repaired", "through", "under"]

REPAIRS: dict[str, Repair] = {}


def register(repair: Repair) -> Repair:
    """Have every audit in this process try `repair`. It replaces one of the same name."""
    REPAIRS[repair.name] = repair
    return repair


# From the least change to the greatest. Of two that give one gradient, the earlier is used.
for built_in in (
    REATTACH,
    STRAIGHT_THROUGH,
    BRIDGE,
    IDENTITY,
    WARP,
    SYMMETRIC,
    BYPASS,
    WARM_BACKWARD,
    WARM,
    TAP,
    ONE_AT_A_TIME,
):
    register(built_in)


def repaired(model: Model, names: Sequence[str]) -> Model:
    """`model` under these repairs, the first innermost. A call that needs no gradient skips the exact ones."""
    full = plain = model
    for name in names:
        full = REPAIRS[name].wrap(full)
        plain = plain if REPAIRS[name].exact else REPAIRS[name].wrap(plain)

    def call(images: Tensor) -> Tensor:
        return full(images) if images.requires_grad else plain(images)

    return call
