"""The one set-up of a user's model, which `audit`, `score` and the named attacks share."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from squall.core.errors import InputError
from squall.runtime.memory import out_of_memory
from squall.runtime.outputs import as_logits
from squall.runtime.randomness import Randomness, randomness, same_logits, seedable
from squall.runtime.seeding import preserved, seeded
from squall.runtime.state import Snapshot, restoring

Model = Callable[[Tensor], Tensor]
"""Any function from images to logits."""

# Enough calls to meet randomness that seldom changes an answer and moves no generator that Squall knows.
RANDOMNESS_CALLS = 16


@dataclass(frozen=True)
class UserModel:
    """The user's own model. Calling it gives checked logits in float32 or wider. Only this is ever scored.

    Attributes:
        replayable: One seed gives one draw.
        needs_autograd: The model differentiates inside its forward pass, so it fails under `no_grad`.
        needs_two_images: It fails on a batch of one, so a lone image is given to it twice.
        initial_state: Set if a call changes the model. Every call then starts from this state.
    """

    module: nn.Module
    device: torch.device
    dtype: torch.dtype
    classes: int = 0
    randomness: Randomness = "fresh"
    replayable: bool = True
    needs_autograd: bool = False
    needs_two_images: bool = False
    initial_state: Snapshot | None = None

    @property
    def random(self) -> bool:
        return self.randomness == "fresh"

    def __call__(self, images: Tensor) -> Tensor:
        return self.call(self.module, images)

    def call(self, function: Model, images: Tensor) -> Tensor:
        """`function`, which is the module or a copy of it, called with the care that this model needs."""
        if self.needs_two_images and len(images) == 1:
            return self.call(function, images.repeat(2, 1, 1, 1))[:1]
        recording = torch.is_grad_enabled()
        # A model that reseeds must not reseed the attack.
        generators = preserved() if self.randomness == "frozen" else nullcontext()
        try:
            with generators, torch.enable_grad() if self.needs_autograd else nullcontext():
                given = images.to(self.device, self.dtype, copy=True)  # it may write to its input
                logits = as_logits(function(given), self.module, given)
        finally:
            if self.initial_state:
                self.initial_state.restore()
        logits = logits.to(images.device, torch.promote_types(logits.dtype, torch.float32))
        return logits if recording or not self.needs_autograd else logits.detach()


@contextmanager
def user_model(module: nn.Module, images: Tensor, *, probe_randomness: bool = True) -> Iterator[UserModel]:
    """Find out from a few `images` how `module` must be called, and hand it back untouched after the block.

    Without `probe_randomness` the model is taken to be random, which is always safe.
    """
    with restoring(module) as snapshot:
        device, dtype = device_and_dtype(module, images)
        images = images.to(device, copy=True)
        with seeded(0, "set-up"):
            model = first_working(UserModel(module, device, dtype), images)
            model = replace(model, initial_state=snapshot if keeps_state(model, images, snapshot) else None)
            if probe_randomness:
                model = replace(model, randomness=randomness(model, images, RANDOMNESS_CALLS))
        with seedable(model, images) if probe_randomness and model.random else nullcontext(True) as replayable:
            yield replace(model, replayable=replayable)


@torch.no_grad()
def first_working(model: UserModel, images: Tensor) -> UserModel:
    """`model` with the plainest way of calling it that works on one image."""
    errors = []
    for two, autograd in itertools.product((False, True), repeat=2):
        trial = replace(model, needs_two_images=two, needs_autograd=autograd)
        try:
            return replace(trial, classes=trial(images[:1]).shape[1])
        except Exception as error:
            if out_of_memory(error):
                raise
            errors.append(error)
    if isinstance(errors[0], InputError):
        raise errors[0]
    raise InputError(
        f"the model fails on images of shape {tuple(images[:1].shape)} ({type(errors[0]).__name__}: {errors[0]}); "
        "check that their size and channels are those that it expects"
    ) from errors[0]


@torch.no_grad()
def keeps_state(model: UserModel, images: Tensor, snapshot: Snapshot) -> bool:
    """Whether calls change the model's weights, or buffers on which its answers depend."""
    with seeded(0):
        first = model(images)
    if not (changed := snapshot.changed()):
        return False
    with seeded(0):
        second = model(images)
    snapshot.restore()
    return any(isinstance(tensor, nn.Parameter) for tensor in changed) or not same_logits(first, second)


def device_and_dtype(model: nn.Module, images: Tensor) -> tuple[torch.device, torch.dtype]:
    """The device and precision of the model's weights; those of `images` when it has none."""
    tensors = itertools.chain(model.parameters(), model.buffers(), [images])
    first = next(tensor for tensor in tensors if tensor.is_floating_point())
    return first.device, first.dtype


class Counting:
    """`model`, with a count of the `images` that it has been called on."""

    def __init__(self, model: Model) -> None:
        self.model, self.images = model, 0

    def __call__(self, images: Tensor) -> Tensor:
        self.images += len(images)
        return self.model(images)


class Enough(BaseException):
    """Ends a model's call early. Its own `except Exception` does not catch this."""


def attempt[T](job: Callable[[], T]) -> T | Exception:
    """The job's result, or its error. For calls that a user's model was not written for, and may fail in any way."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return job()
    except Exception as error:
        if out_of_memory(error):
            raise
        return error.with_traceback(None)


def in_front(layer: nn.Module, model: nn.Module) -> nn.Module:
    """`layer` and then `model`, in the mode that `model` has. `train()` would reset the layers inside."""
    both = nn.Sequential(layer, model)
    both.training = layer.training = model.training
    return both
