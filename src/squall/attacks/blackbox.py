"""Attacks that use no gradient of the model. Each call serves all the images that are not yet misclassified."""

import bisect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace

import torch
from torch import Tensor, nn

from squall.attacks.base import Attack
from squall.attacks.gradients import Query, jittered
from squall.attacks.gust import Gust
from squall.attacks.loop import Reading, Walk
from squall.attacks.rules import adam, from_tanh, to_tanh
from squall.attacks.task import Task
from squall.core.threats import per_image
from squall.core.validation import at_least, positive
from squall.runtime.calling import user_model
from squall.runtime.memory import batch_size
from squall.runtime.seeding import fresh_seed, replaying


def coin_signs(*shape: int, like: Tensor) -> Tensor:
    return torch.randint(2, shape, device=like.device, dtype=like.dtype).mul_(2).sub_(1)


def probe(
    task: Task, query: Query, walk: Walk, pairs: int, sample: Callable[..., Tensor], place: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Compare the loss at `place(v)` and `place(-v)` for random directions `v`, shaped `(group, N, C, H, W)`.

    Returns the mean of each half difference times its direction, and the half differences' root mean square.
    Both sides of a pair meet the same draw, so that most of the model's noise cancels.
    """
    count = len(walk.point)
    slope, square = torch.zeros_like(walk.point), walk.point.new_zeros(count)
    copies = 1 if task.whole_batch else max(1, (task.max_batch or batch_size(walk.point)) // count)
    for group in torch.arange(pairs).split(copies):
        directions, labels = sample(len(group), *walk.point.shape, like=walk.point), walk.labels.repeat(len(group))
        paired = replaying(fresh_seed(), query)
        sides = [paired(place(side).flatten(0, 1), labels).loss.view(-1, count) for side in (directions, -directions)]
        half = ((sides[0] - sides[1]) / 2).nan_to_num(0.0, 0.0, 0.0).to(slope.dtype)
        slope += torch.einsum("gn,gnchw->nchw", half, directions)
        square += half.square().sum(0)
    return slope / pairs, (square / pairs).sqrt()


@dataclass(frozen=True)
class SPSA(Attack):
    """Adam on gradients estimated from `pairs` of queries, `delta` away along random signs (Uesato et al., 2018)."""

    _: KW_ONLY
    pairs: int = 128
    delta: float = 0.01
    step_size: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1, pairs=self.pairs)
        positive(delta=self.delta, step_size=self.step_size)

    @property
    def passes(self) -> int:
        return super().passes * self.pairs

    def climb(self, task: Task) -> Tensor:
        query = Query(task.model, task.aim(self.loss), self.draws)

        def rule(walk: Walk, reading: Reading) -> Tensor:
            slope, _ = probe(
                task, query, walk, self.pairs, coin_signs, lambda v: (walk.point + self.delta * v).clamp_(0, 1)
            )
            return walk.point + self.step_size * adam(walk, slope / self.delta)

        return task.ascend(query, rule, self.steps, task.images, stop=True)


@dataclass(frozen=True)
class NAttack(Attack):
    """Moves a Gaussian of deviation `sigma`, in tanh space, toward its samples of highest loss (Li et al., 2019).

    Unlike the original it samples its `population` in opposite pairs, and does not stop at one wrong draw.
    """

    steps: int = 200
    _: KW_ONLY
    population: int = 100
    sigma: float = 0.1
    step_size: float = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(2, population=self.population)
        positive(sigma=self.sigma, step_size=self.step_size)

    @property
    def passes(self) -> int:
        return super().passes * self.population

    def climb(self, task: Task) -> Tensor:
        query = Query(task.model, task.aim(self.loss), self.draws)

        def gaussian(*shape: int, like: Tensor) -> Tensor:
            return like.new_empty(shape).normal_()

        def rule(walk: Walk, reading: Reading) -> Tensor:
            mean = walk.memory["mean"]

            def place(directions: Tensor) -> Tensor:
                return walk.threat.project(from_tanh(mean + self.sigma * directions), walk.origin)

            slope, size = probe(task, query, walk, self.population // 2, gaussian, place)
            walk.memory["mean"] = mean + self.step_size / self.sigma * slope / per_image(size.clamp_min(1e-30))
            return from_tanh(walk.memory["mean"])

        return task.ascend(query, rule, self.steps, task.images, stop=True, memory={"mean": to_tanh(task.images)})


@dataclass(frozen=True)
class Square(Attack):
    """Random search that repaints one square a query and keeps it if the loss rises (Andriushchenko et al., 2020).

    A random model is held at one draw for a few queries, and the best point is then measured again on a new one, so
    that no lucky loss stays in the way. Under L2 each square holds a smooth hill, simpler than the original's.

    Attributes:
        share: The first squares' part of the image. It halves on a schedule that scales with `steps`.
    """

    steps: int = 5000
    _: KW_ONLY
    share: float = 0.8

    HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
    QUERIES_A_DRAW = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        positive(share=self.share)

    def climb(self, task: Task) -> Tensor:
        query, seed = Query(task.model, task.aim(self.loss), self.draws), fresh_seed()
        count, channels, _, width = task.images.shape

        def held(points: Tensor, labels: Tensor) -> Reading:
            return replaying(seed, query)(points, labels)

        def rule(walk: Walk, reading: Reading) -> Tensor:
            nonlocal seed
            better = reading.loss >= walk.memory["loss"]
            walk.memory["loss"] = torch.where(better, reading.loss, walk.memory["loss"])
            best = walk.memory["best"] = torch.where(per_image(better), walk.point, walk.memory["best"])
            if task.random and (walk.step + 1) % self.QUERIES_A_DRAW == 0:
                seed = fresh_seed()
                walk.memory["loss"].fill_(-torch.inf)
                return best
            return best if walk.step == walk.steps - 1 else self.repaint(best, walk)

        stripes = coin_signs(count, channels, 1, width, like=task.images).expand_as(task.images)
        start = task.threat.project(task.images + task.threat.radius * task.threat.direction(stripes), task.images)
        memory = {"best": start, "loss": start.new_full((count,), -torch.inf)}
        return task.ascend(held if task.random else query, rule, self.steps, start, stop=True, memory=memory)

    def repaint(self, best: Tensor, walk: Walk) -> Tensor:
        """`best` with one square, at the same place in every image, pushed to a new corner of colour space."""
        count, channels, height, width = best.shape
        share = self.share / 2 ** bisect.bisect(self.HALVINGS, walk.progress)
        side = min(max(1, round((share * height * width) ** 0.5)), height, width)
        top, left = (int(torch.randint(length - side + 1, ())) for length in (height, width))
        window = (..., slice(top, top + side), slice(left, left + side))
        signs = coin_signs(count, channels, 1, 1, like=best)
        proposal = best.clone()
        proposal[window] += walk.threat.square_step(best[window] - walk.origin[window], signs)
        return proposal


@dataclass(frozen=True)
class Transfer(Attack):
    """Attacks `source`, a second model, and never looks at the first.

    Attributes:
        smoothing: The deviation of Gaussian noise, in pixels, put in front of `source`. Its mean gradient then follows
            the broad shape of the loss, which models share, and not the detail, which they do not.
    """

    steps: int = 50
    _: KW_ONLY
    source: nn.Module = field(repr=False)
    smoothing: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        positive(smoothing=self.smoothing)

    def climb(self, task: Task) -> Tensor:
        with user_model(self.source, task.images[:2]) as source:
            model = jittered(source, self.smoothing) if self.smoothing else source
            random = source.random or bool(self.smoothing)
            # No margin is enough: an image that the source only just misclassifies would not transfer.
            moved = replace(task, model=model, random=random, tolerance=torch.inf, whole_batch=False)
            return Gust(self.steps, self.draws, loss=self.loss).climb(moved)
