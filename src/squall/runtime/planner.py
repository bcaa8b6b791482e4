"""Choosing the fastest way to run a model that keeps its logits and gradient. No timing enters the choice."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from squall.core.errors import InputError
from squall.core.threats import cosines
from squall.losses import soft_margin
from squall.runtime import winograd
from squall.runtime.calling import Model, UserModel, attempt
from squall.runtime.fast import Plan, PooledNoise, has_fast_bfloat16, tuned
from squall.runtime.outputs import as_logits
from squall.runtime.recompute import recorded
from squall.runtime.seeding import seeded

Precision = Literal["auto", "float32", "bfloat16"]

# A plan is checked on this many images. A fault of layout or precision shows on nearly every image.
CHECK_IMAGES = 4
# bfloat16 flips a few ReLUs, so its gradient is never the same. At this cosine a step still gains nine tenths as much.
LEAST_COSINE = 0.9
# The largest error of a logit, as a share of the logits' deviation, with and without bfloat16.
LOGIT_ERROR = {True: 0.25, False: 1e-3}
# Other images may show a larger error than the few that were checked.
ERROR_ALLOWANCE = 3
# An attack's job must be this many passes, or the check costs more than it can save.
LEAST_PASSES = 100 * CHECK_IMAGES
# Multiply-adds in one image's forward pass, below which the calls' overhead leaves an attack nothing to gain.
LEAST_WORK = 500_000
# Below this many pixels in a training batch, casts and changes of layout cost more than they save.
LEAST_PIXELS = 16_384
# Loading Winograd's kernels takes a second, which they win back over this many multiply-adds.
WINOGRAD_WORK = 3e11
# Compiling takes about a minute. It is repaid above these multiply-adds of an attack, and pixels of a training run. On
# a CPU it never is: the convolutions take nearly all the time, and it leaves them as they are.
COMPILE_WORK, COMPILE_PIXELS = {"cuda": 1e16}, {"cuda": 2e9}


@dataclass(frozen=True)
class FastCopy:
    """How attacks run a model.

    Attributes:
        pooled: Its noise comes from `PooledNoise`.
        tolerance: A margin above this in the copy is sure to be positive in the model itself.
    """

    plan: Plan = field(default_factory=Plan)
    pooled: bool = False
    tolerance: float = 0.0

    def build(self, model: UserModel, images: Tensor) -> Model:
        example = images[:1].repeat(2, 1, 1, 1).to(model.device, model.dtype)
        with seeded(0):
            return partial(model.call, tuned(model.module, self.plan, example, PooledNoise() if self.pooled else None))


def plan_attack(
    model: UserModel, images: Tensor, passes: int, *, exact: bool, repair: Callable[[Model], Model] | None = None
) -> FastCopy:
    """The fast copy for a job of this many `passes`.

    Args:
        exact: Keep the model's precision and its own draws.
        repair: What the attack will put around the copy. Compiled code and custom kernels would hide from it.
    """
    # A copy would not follow a model that reseeds or changes itself.
    if passes < LEAST_PASSES or model.dtype != torch.float32 or model.randomness == "frozen" or model.initial_state:
        return FastCopy()
    images = images[:CHECK_IMAGES]
    counter = OpCounter.of(model, images)
    if (work := counter.work / len(images)) < LEAST_WORK:
        return FastCopy()
    pooled = counter.poolable and model.device.type == "cpu" and not exact
    channels_last = counter.convolves and (pooled or not counter.poolable)
    wanted = Plan(
        bfloat16=has_fast_bfloat16(model.device) and not exact,
        channels_last=channels_last,
        fold=counter.convolves,
        # Compiled code draws other noise than eager code, so only a model without any can be checked.
        compile=not (model.random or repair) and work * passes > COMPILE_WORK.get(model.device.type, torch.inf),
        winograd=channels_last and not repair and counter.repays_winograd(passes / len(images)),
    )

    def build(plan: Plan) -> Model:
        copy = FastCopy(plan, pooled).build(model, images)
        return repair(copy) if repair else copy

    found = first_faithful(build, wanted, images)
    return FastCopy() if found is None else FastCopy(found[0], pooled, ERROR_ALLOWANCE * found[1])


def plan_training(
    net: nn.Module, images: Tensor, pixels: int, precision: Precision, compile: Literal["auto"] | bool
) -> Plan:
    """The plan for a run that passes this many `pixels` through `net` in batches like `images`.

    A `precision` or `compile` other than "auto" is the user's choice, and is kept.
    """
    device, large = images.device, images[:, 0].numel() >= LEAST_PIXELS
    few = images[:CHECK_IMAGES]
    wanted = Plan(
        bfloat16=precision == "auto" and large and has_fast_bfloat16(device),
        channels_last=large,
        winograd=large and compile is not True and OpCounter.of(net, few).repays_winograd(pixels / few[:, 0].numel()),
    )

    def build(plan: Plan) -> Model:
        call = tuned(net, plan, images, PooledNoise())
        return lambda points: as_logits(call(points), net, points)

    found = first_faithful(build, wanted, few)
    plan = found[0] if found else Plan()
    if compile == "auto":
        compile = pixels >= COMPILE_PIXELS.get(device.type, torch.inf) and can_compile(device)
    elif compile and not can_compile(device):
        raise InputError(f"compile=true needs a working compiler for {device.type}; install one, or set compile=false")
    return replace(plan, bfloat16=plan.bfloat16 or precision == "bfloat16", compile=compile)


def first_faithful(build: Callable[[Plan], Model], wanted: Plan, images: Tensor) -> tuple[Plan, float] | None:
    """`wanted`, or the fastest lesser plan, that agrees with no plan under one draw; and its logits' largest error."""

    def run(plan: Plan) -> tuple[Tensor, Tensor]:
        model, points = build(plan), images.clone().requires_grad_()
        with seeded(0), torch.enable_grad():
            logits = recorded(model, points).float()
            loss = soft_margin(logits, logits.new_zeros(len(images), dtype=torch.long)).sum()
            gradient = (
                torch.autograd.grad(loss, points, materialize_grads=True)[0] if loss.requires_grad else 0 * images
            )
        return logits.detach(), gradient.nan_to_num(0.0, 0.0, 0.0)

    if isinstance(truth := attempt(partial(run, Plan())), Exception):
        return None
    eager = replace(wanted, compile=False)
    direct = replace(eager, winograd=False)
    lesser = [replace(eager, fold=False), direct, replace(direct, channels_last=False), replace(eager, bfloat16=False)]
    for plan in dict.fromkeys([wanted, eager, *lesser, Plan(fold=wanted.fold), Plan()]):
        # A `view` of channels-last memory may fail, or an operator may lack bfloat16.
        if isinstance(found := attempt(partial(run, plan)), Exception):
            continue
        error = float((found[0] - truth[0]).abs().max())
        both_zero = ~(found[1].flatten(1).any(1) | truth[1].flatten(1).any(1))
        close = error <= LOGIT_ERROR[plan.bfloat16] * float(truth[0].std(1).mean())
        if close and (cosines(found[1], truth[1]) + both_zero).mean() >= LEAST_COSINE:
            return plan, error
    return None


def can_compile(device: torch.device) -> bool:
    """Found by trying, since compilation needs a compiler, Python's headers and, on a GPU, Triton."""
    with suppress(RuntimeError):
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
        return True
    return False


class OpCounter(TorchFunctionMode):
    """Counts the multiply-adds of a call, and notes whether it convolves or draws noise that can be pooled."""

    def __init__(self) -> None:
        super().__init__()
        self.work, self.winograd_work, self.convolves, self.poolable = 0, 0, False, False

    @classmethod
    def of(cls, model: Model, images: Tensor) -> "OpCounter":
        with seeded(0), torch.no_grad(), cls() as counter:
            attempt(partial(model, images))
        return counter

    def repays_winograd(self, calls: float) -> bool:
        return self.winograd_work * calls > WINOGRAD_WORK and winograd.available()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func in (F.conv2d, F.linear) and len(args) > 1:
            self.work += (work := out.numel() * args[1][0].numel())
            self.winograd_work += work * (func is F.conv2d and winograd.suits(*args, **(kwargs or {})))
        self.convolves |= func is F.conv2d
        self.poolable |= PooledNoise.serves(func, args, kwargs or {})
        return out
