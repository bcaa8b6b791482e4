"""How much a forward pass keeps for its backward pass, and recomputing what does not fit."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from squall.runtime.calling import Enough, Model
from squall.runtime.seeding import rewinding, seeded

# An operation reads what it saved in any order, and saves fewer tensors than this.
LOOKAHEAD = 16

_limit: ContextVar[int | None] = ContextVar("limit", default=None)


class Window:
    """Holds the latest `limit` bytes that autograd saves in one call. For earlier tensors it makes the call again.

    It needs no knowledge of the model's structure. A pass that saves k times the limit costs about k / 2 more calls.

    Attributes:
        total: The bytes that the latest call saved, held or not.
    """

    def __init__(self, call: Callable[[], Tensor], limit: int) -> None:
        self.again, self.limit = rewinding(call), limit
        self.held: OrderedDict[int, tuple[Tensor, int]] = OrderedDict()
        self.total, self.running = 0, False

    def run(self, call: Callable[[], Tensor], until: int | None = None) -> Tensor:
        """Make the call, and end it early once the tensor numbered `until` is saved."""
        storages, count, size = WeakIdKeyDictionary(), 0, 0

        def pack(tensor: Tensor) -> int:
            nonlocal count, size
            with torch._C.DisableTorchFunction():  # a repair would take this for the model's own detaching
                storage, tensor = tensor.untyped_storage(), tensor.detach()
            added = 0 if storage in storages else storages.setdefault(storage, storage.nbytes())
            self.held[count], count, size = (tensor, added), count + 1, size + added
            self.total += added
            while size > self.limit and len(self.held) > 2 * LOOKAHEAD:
                size -= self.held.popitem(last=False)[1][1]
            if count - 1 == until:
                raise Enough
            return count - 1

        self.held.clear()
        self.total, self.running = 0, True
        try:
            with torch.enable_grad(), saved_tensors_hooks(pack, self.unpack):
                return call()
        finally:
            self.running = False

    def unpack(self, number: int) -> Tensor:
        if number not in self.held:
            if self.running:
                raise MemoryError("the model's own backward pass needs more than may be kept")
            with suppress(Enough):
                self.run(self.again, until=number + LOOKAHEAD)
        return self.held[number][0]


@contextmanager
def recomputing(limit: int) -> Iterator[None]:
    """Within the block, a `recorded` call keeps at most `limit` bytes."""
    token = _limit.set(limit)
    try:
        yield
    finally:
        _limit.reset(token)


def recorded(model: Model, points: Tensor) -> Tensor:
    """The model's logits, to be differentiated."""
    if (limit := _limit.get()) is None:
        return model(points)
    call = partial(model, points)
    return Window(call, limit).run(call)


def bytes_an_image(model: Model, image: Tensor, limit: int) -> int:
    """What one more image adds to all that a pass saves, which leaves the weights out. At most `limit` is held."""
    totals = []
    for count in (2, 3):
        call = partial(model, image.repeat(count, 1, 1, 1).requires_grad_())
        with seeded(0), suppress(MemoryError):
            (window := Window(call, limit)).run(call)
        totals.append(window.total)
        window.held.clear()
    return totals[1] - totals[0]
