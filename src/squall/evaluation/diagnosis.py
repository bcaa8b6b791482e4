"""The first look at the model, on a few images: where is its gradient, how true is that, and how noisy?"""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from squall import losses
from squall.attacks.gradients import Backprop, input_gradient
from squall.attacks.repairs import REPAIRS, repaired
from squall.attacks.task import Task
from squall.core.errors import error_words
from squall.evaluation.checks.batch_independence import depends_on_batch, differs_by_row
from squall.evaluation.checks.finite_differences import SOUND
from squall.evaluation.setup import Substitute
from squall.evaluation.substitutes import GradientFinder
from squall.results.diagnosis import Diagnosis, Gradient, Output, OwnGradient
from squall.runtime.calling import UserModel, attempt
from squall.runtime.planner import plan_attack
from squall.runtime.recompute import recorded

# The images of the first look, whatever the device or the batch size. They put a correlation within about 0.05.
PROBE_IMAGES = 32
# They are taken this many at a time, which fits any memory, and meets several draws of noise that a batch shares.
PROBE_BATCH = 8
# The deviation of a trained network's logits lies well inside this range.
USUAL_SPREAD = (1e-2, 1e2)
# Draws and batches for the coherence. They tell 1% of signal from 3%, which is all that the budget needs.
COHERENCE_DRAWS, COHERENCE_BATCHES = 8, 2


def diagnose(
    model: UserModel,
    inner: UserModel | None,
    parts: Sequence[Task],
    passes: int,
    repair: bool,
    exact: bool,
) -> Diagnosis:
    """Look at the model on the tasks in `parts`.

    Args:
        inner: The classifiers inside the defence, as one model.
        passes: The size of the whole job.
        exact: Keep full precision for a model that is not random.
    """
    task, finder = parts[0], GradientFinder(parts, model.replayable)
    gradients, share = with_coherence(finder.find(inner, repair), parts, finder.errors)
    # Steps that hide a gradient tend to be ones that a rounding error can tip.
    exact = not gradients or (not model.random and (exact or not (gradients[0].own and gradients[0].verified)))
    fast = plan_attack(model, task.images, passes, exact=exact)

    def planned(gradient: Gradient) -> Gradient:
        if gradient.own or gradient.inner:
            return replace(gradient, fast=fast) if gradient.own else gradient
        wrap = partial(repaired, names=gradient.repairs)
        return replace(gradient, fast=plan_attack(model, task.images, passes, exact=exact, repair=wrap))

    logits = task.answers(task.images, 1)[0]
    logits = logits[logits.isfinite().all(1)]
    spread = float(logits.std(1).median()) if len(logits) else 0.0
    return Diagnosis(
        randomness=model.randomness,
        output=kind_of_output(logits, spread),
        spread=spread,
        gradient=own_gradient(parts),
        gradients=tuple(map(planned, gradients)),
        coherence=share,
        batch_dependent=model.needs_two_images or depends_on_batch(task),
        positional=not model.random and differs_by_row(task),
        fast=fast,
        sound=bool(gradients) and (gradients[0].correlation or 0) >= SOUND,
        images=sum(len(part.images) for part in parts),
        repeatability=finder.reference(gradients[0].repairs).repeatability if gradients else None,
        replayable=model.replayable,
        shared_draws=model.random and not differs_by_row(task),
        failed_repairs=finder.errors,
        stateful=model.initial_state is not None,
    )


def substitute(model: UserModel, gradient: Gradient, images: Tensor) -> Substitute:
    """The fast copy of `model` under the gradient's repairs."""
    exact = not gradient.inner and all(REPAIRS[name].exact for name in gradient.repairs)
    call = repaired(gradient.fast.build(model, images), gradient.repairs)
    return Substitute(gradient, call, model.random, gradient.fast.tolerance if exact else torch.inf)


def in_train_mode(model: nn.Module) -> bool:
    """Whether a module that acts on its mode is in train mode. Mere containers are often left so, and do not count."""

    def acts_on_mode(module: nn.Module) -> bool:
        code = getattr(inspect.getattr_static(type(module), "forward"), "__code__", None)
        return code is not None and "training" in code.co_names

    return any(module.training and acts_on_mode(module) for module in model.modules())


def kind_of_output(logits: Tensor, spread: float) -> Output:
    if len(logits) and logits.min() >= 0 and torch.allclose(logits.sum(1), logits.new_ones(()), atol=1e-2):
        return "probabilities"
    return "scaled" if spread > USUAL_SPREAD[1] or 0 < spread < USUAL_SPREAD[0] else "logits"


def own_gradient(parts: Sequence[Task]) -> OwnGradient:
    def gradient_on(task: Task) -> Tensor:
        points = task.images.clone().requires_grad_()
        return input_gradient(losses.soft_margin(recorded(task.model, points), task.labels), points)

    if isinstance(gradient := attempt(partial(gradient_on, parts[0])), Exception):
        return "missing"
    return "non-finite" if not gradient.isfinite().all() else "usable" if gradient.any() else "zero"


def with_coherence(
    gradients: list[Gradient], parts: Sequence[Task], errors: dict[str, str]
) -> tuple[list[Gradient], float]:
    """The gradients and the first one's coherence. A repair that fails on these further draws gives way to the next."""
    for place, gradient in enumerate(gradients):
        job = partial(coherence, parts[:COHERENCE_BATCHES], gradient)
        found = 1.0 if gradient.inner or not parts[0].random else job() if gradient.own else attempt(job)
        if not isinstance(found, Exception):
            return [replace(gradient, in_full=True), *gradients[place + 1 :]], found
        errors[gradient.repairs[0]] = error_words(found)
    return [], 1.0


def coherence(parts: Sequence[Task], gradient: Gradient) -> float:
    """The share of one draw's squared gradient that the other draws have too."""
    shares = []
    for task in parts:
        source = Backprop(repaired(task.model, gradient.repairs), losses.soft_margin)
        total, squares = torch.zeros_like(task.images), task.images.new_zeros(len(task.images))
        for _ in range(COHERENCE_DRAWS):
            draw = source(task.images, task.labels).gradient
            total, squares = total + draw, squares + draw.square().sum((1, 2, 3))
        shares.append((total.square().sum((1, 2, 3)) - squares) / ((COHERENCE_DRAWS - 1) * squares))
    return float(torch.cat(shares).nanmean().nan_to_num(1.0).clamp(1e-4, 1))
