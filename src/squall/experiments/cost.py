"""What experiments cost: the passes in their declarations, at a price for each network."""

import timeit
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import torch

from squall import transforms
from squall.attacks.gradients import Backprop
from squall.evaluation.efforts import EFFORTS
from squall.experiments.bart import RESNET50
from squall.experiments.parts import Experiment, Model, Row, Scale, Training, TransferFrom
from squall.losses import cross_entropy
from squall.nets.resnet import ResNet
from squall.runtime.fast import tuned
from squall.runtime.planner import plan_training
from squall.runtime.seeding import seeded

# Milliseconds for a pass of one image, on one core with bfloat16. The wide networks' are scaled from ResNet-20's.
NETWORKS = {"resnet20": 0.55, "wrn-28-4": 8.0, "wrn-34-10": 60.0, RESNET50: 100.0}
TRANSFORM, SURROGATE = 0.12, 3.0  # at 32 pixels
# An audit's scoring, checks and plain PGD, in passes an image.
OVERHEAD = 45
CIFAR_IMAGES, IMAGENET_IMAGES = 50_000, 1_281_167
# The recipes' batch, and enough calls for one to be free of warming up.
PACE_IMAGES, PACE_CALLS = 128, 4


class Cost(NamedTuple):
    """In passes of one image through a classifier, and in hours on one core."""

    passes: float
    hours: float


def estimate(
    experiments: Iterable[Experiment], scale: Scale, is_trained: Callable[[Training], bool] = lambda run: False
) -> Cost:
    """At `small` or `paper`, on the papers' data. Work that the experiments share counts once."""
    work = dict(job for each in experiments for row in each.rows(scale) for job in jobs(each, row, scale))
    left = [cost for key, cost in work.items() if not (isinstance(key, Training) and is_trained(key))]
    return Cost(sum(cost.passes for cost in left), sum(cost.hours for cost in left))


def pace(device: torch.device) -> float:
    """The hours that this device takes for each hour of an estimate, from timed passes of ResNet-20."""
    with seeded(0, "pace"):
        net = ResNet().eval().requires_grad_(False).to(device)
        images = torch.rand(PACE_IMAGES, 3, 32, 32, device=device)
        plan = plan_training(net, images, CIFAR_IMAGES * images[0, 0].numel(), "auto", compile=False)
    source, labels = Backprop(tuned(net, plan, images), cross_entropy), images.new_zeros(PACE_IMAGES, dtype=torch.long)
    seconds = min(timeit.repeat(lambda: source(images, labels).loss.cpu(), number=1, repeat=PACE_CALLS))
    return 1000 * seconds / PACE_IMAGES / NETWORKS["resnet20"]


def jobs(experiment: Experiment, row: Row, scale: Scale) -> Iterator[tuple[Hashable, Cost]]:
    setup, k = row.setup, row.setup.k or 0
    yield from trainings(setup.model)
    if isinstance(row.attack, TransferFrom):
        yield from trainings(row.attack.source)
    if row.needs_surrogates:
        steps, size = scale.surrogates
        hours = len(transforms.names()) * steps * size * 1.5 * SURROGATE * area(setup.model) / 3.6e6
        yield "surrogates", Cost(0, hours)
    attack, calls = (row.attacked, row.attack, row.needs_surrogates), row.attacked.images * setup.members
    yield attack, passing(setup.model, calls * row.attack.passes, k, row.learned)
    if experiment.measures == "accuracy":
        effort = EFFORTS[scale.effort].budget
        yield (*attack, "scoring"), passing(setup.model, calls * OVERHEAD, k)
        # A barrage's gradient is so noisy that the audit tends to spend all that it may.
        steps = effort.most_steps if k else effort.steps
        yield setup, passing(setup.model, setup.images * setup.members * (OVERHEAD + steps), k)


def trainings(run: Model | None) -> Iterator[tuple[Hashable, Cost]]:
    if isinstance(run, Training):
        yield from trainings(run.start)
        recipe, images = run.recipe, run.limit or (IMAGENET_IMAGES if network(run) == RESNET50 else CIFAR_IMAGES)
        attack = 0 if recipe.objective == "clean" else recipe.steps + 1
        k = sum(recipe.barrage) / 2 if isinstance(recipe.barrage, tuple) else recipe.barrage
        yield run, passing(run, recipe.epochs * images * (attack + 2), k)


def passing(model: Model, passes: float, k: float, learned: bool = False) -> Cost:
    each = NETWORKS[network(model)] + k * area(model) * (TRANSFORM + learned * SURROGATE)
    return Cost(passes, passes * each / 3.6e6)


def network(model: Model) -> str:
    """A given model is priced as ResNet-50."""
    return model.recipe.net if isinstance(model, Training) else RESNET50


def area(model: Model) -> float:
    return (224 / 32) ** 2 if network(model) == RESNET50 else 1
