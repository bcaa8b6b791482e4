"""The barrage of random transforms (BaRT; Raff, Sylvester, Forsyth and McLean, CVPR 2019)."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, cycle
from numbers import Integral
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from squall import transforms as built_in
from squall.core import validation
from squall.core.errors import InputError
from squall.nets.surrogate import Surrogates
from squall.runtime.entropy import unpredictable
from squall.runtime.jit import in_parallel
from squall.transforms import Params, Transform
from squall.transforms.images import chunk_length, collect, prepare
from squall.transforms.ops import full_precision, needs_gradient, straight_through, with_gradient
from squall.transforms.parameters import Size, random
from squall.transforms.transform import check_request

GRADIENTS = ("exact", "identity", "learned")
# In smaller images, Python takes most of the time, and threads would only wait for each other.
THREADED_VALUES = 3 * 160**2


@dataclass(frozen=True)
class Draw:
    """Every random choice of one call.

    `names[i]` lists the transforms of image `i` in order. `params[name]` has a row for each use of that transform,
    in the order in which `names` mentions them.
    """

    size: Size
    names: list[list[str]]
    params: dict[str, Params]

    def rows(self, name: str, uses: list[int]) -> Params:
        """The parameters of some of a transform's uses."""
        chosen = uses if len(uses) > 1 else slice(uses[0], uses[0] + 1)  # A slice spares a copy.
        return {key: torch.from_numpy(values.numpy()[chosen]) for key, values in self.params[name].items()}


class Barrage(nn.Module):
    """Puts each image through its own `k` random transforms, from different groups, in random order.

    Takes and returns float `(N, C, H, W)` images in [0, 1]. Every call draws afresh, in eval mode too, and
    unpredictably outside `squall.seeded`. If `k` exceeds the number of groups (ten, or eight for one-channel images),
    groups may repeat.

    Args:
        k: The number of transforms, or a `(low, high)` range, ends included, that each image draws its number from.
        transforms: Names and `Transform`s to choose from; by default the 25. A later one replaces its namesake.
        exclude: Names of transforms or groups to leave out.
        gradient: What the backward pass goes through: the transforms ("exact"), nothing ("identity"), or networks
            that imitate them ("learned"). The forward value is the same.
        surrogates: The folder that `train_surrogates` wrote, for "learned".
    """

    def __init__(
        self,
        k: int | Sequence[int] = 5,
        *,
        transforms: Iterable[str | Transform] | None = None,
        exclude: Iterable[str] = (),
        gradient: str = "exact",
        surrogates: str | Path | None = None,
    ) -> None:
        super().__init__()
        self.exclude = (exclude,) if isinstance(exclude, str) else tuple(exclude)
        self.transforms = _choose(built_in.names() if transforms is None else transforms, self.exclude)
        self.surrogates = None if surrogates is None else Surrogates.load(surrogates)
        self.k = k
        self.gradient = gradient
        self._recorded: list[Draw] | None = None
        self._replayed: Iterator[Draw] | None = None

    @property
    def k(self) -> int | Sequence[int]:
        low, high = self._depths
        return low if low == high else (low, high)

    @k.setter
    def k(self, k: int | Sequence[int]) -> None:
        ends = tuple(k) if isinstance(k, list | tuple) else (k, k)
        if len(ends) != 2 or not all(isinstance(end, Integral) for end in ends) or not 0 <= ends[0] <= ends[1]:
            raise InputError(f"k={k!r} is not a number of transforms; give 0 or more, or a range such as (0, 5)")
        self._depths = int(ends[0]), int(ends[1])

    @property
    def gradient(self) -> str:
        return self._gradient

    @gradient.setter
    def gradient(self, gradient: str) -> None:
        validation.one_of(GRADIENTS, gradient=gradient)
        if gradient == "learned":
            if self.surrogates is None:
                raise InputError("gradient='learned' needs surrogates=FOLDER; train_surrogates writes such a folder")
            self.surrogates.require(self.transforms.values())
        self._gradient = gradient

    @unpredictable()
    def draw(self, n: int, size: Sequence[int], channels: int = 3) -> Draw:
        """The choices for `n` images of `size` (height, width), to pass along with them in a later call."""
        size = check_request(n, size)
        members = defaultdict(list)
        for name, transform in self.transforms.items():
            if transform.suits(channels):
                members[transform.group].append(name)
        groups = list(members.values())
        if not groups:
            raise InputError(f"transforms all need colour, but the images have {channels} channel; choose others")

        low, high = self._depths
        if not high:  # Drawing nothing shows an audit that the model is not random.
            return Draw(size, [[] for _ in range(n)], {})
        depths = (low + random(n) * (high - low + 1)).astype(int).tolist()
        shuffled = random(n, len(groups)).argsort(1).tolist()
        repeating = (random(n, high) * len(groups)).astype(int).tolist()
        names = []
        for depth, distinct, free, picks in zip(depths, shuffled, repeating, random(n, high).tolist(), strict=True):
            order = (distinct if depth <= len(groups) else free)[:depth]
            names.append([groups[g][int(pick * len(groups[g]))] for g, pick in zip(order, picks, strict=False)])
        return Draw(size, names, {name: self.transforms[name].draw(uses, size) for name, uses in _uses(names).items()})

    @contextmanager
    def record(self) -> Iterator[list[Draw]]:
        """Collect the draw of each call made in the block, wherever in a model the barrage sits."""
        outer, self._recorded = self._recorded, []
        try:
            yield self._recorded
        finally:
            self._recorded = outer

    @contextmanager
    def replay(self, draws: Draw | Sequence[Draw]) -> Iterator[None]:
        """Let the calls in the block use `draws` in turn, starting over after the last."""
        if not draws:
            raise InputError(f"draws={draws!r} holds nothing to replay; call the model inside `with barrage.record()`")
        outer, self._replayed = self._replayed, cycle([draws] if isinstance(draws, Draw) else draws)
        try:
            yield
        finally:
            self._replayed = outer

    def forward(self, images: Tensor, draw: Draw | None = None) -> Tensor:
        if torch.compiler.is_compiling():  # No two calls take the same path, so there is nothing to compile.
            return torch.compiler.disable(self._defend)(images, draw)
        return self._defend(images, draw)

    def extra_repr(self) -> str:
        return f"k={self.k}, transforms={len(self.transforms)}, gradient={self.gradient!r}"

    def _defend(self, images: Tensor, draw: Draw | None) -> Tensor:
        work, dtype = prepare(images)
        n, channels, height, width = work.shape
        if draw is None and self._replayed is not None:
            draw = next(self._replayed)
        draw = self.draw(n, (height, width), channels) if draw is None else self._check(draw, n, (height, width))
        if self._recorded is not None:
            self._recorded.append(draw)
        if not draw.params:
            return work.to(dtype)
        source = work.detach() if self.gradient == "identity" else work
        with full_precision(work):
            results = (
                self._run_on_threads(source, draw)
                if self._suits_threads(source)
                else collect(self._run(source, draw), work)
            )
        return (straight_through(results, work) if self.gradient == "identity" else results).to(dtype)

    def _run(self, images: Tensor, draw: Draw) -> Iterator[tuple[int, Tensor]]:
        """Each image with its place in the batch, as soon as it is finished."""
        # Kept apart, the images move between batches without the whole batch being copied, forwards or backwards.
        current = dict(enumerate(images.unbind()))
        steps_left = [len(sequence) for sequence in draw.names]
        for name, members, rows in _schedule(draw.names, chunk_length(images)):
            batch = torch.stack([current[i] for i in members]) if len(members) > 1 else current[members[0]][None]
            result = self._step(self.transforms[name], batch.contiguous(), draw.rows(name, rows))
            for i, image in zip(members, result.unbind() if len(members) > 1 else [result.squeeze(0)], strict=True):
                current[i] = image
                steps_left[i] -= 1
                if not steps_left[i]:
                    yield i, current.pop(i)
        yield from current.items()

    def _suits_threads(self, images: Tensor) -> bool:
        """Other threads would not see this one's autograd hooks and modes, and a user's transform may not bear them."""
        watched = torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
        return (
            images.is_cpu
            and min(len(images), torch.get_num_threads()) > 1
            and images.shape[1:].numel() >= THREADED_VALUES
            and not (watched or needs_gradient(images))
            and all(getattr(each.function, "__module__", "").startswith("squall.") for each in self.transforms.values())
        )

    def _run_on_threads(self, images: Tensor, draw: Draw) -> Tensor:
        """An image to a thread. One image's operations are too short for torch to share among threads."""
        plain, plans = images.detach(), _plans(draw.names)
        results = np.empty_like(plain.numpy())

        def finish(first: int, last: int) -> None:
            for place in range(first, last):
                image = plain[place : place + 1]
                for name, use, _ in plans[place]:
                    image = self.transforms[name].run(image.contiguous(), draw.rows(name, [use]))
                results[place] = image.numpy()

        in_parallel(finish, len(images), grain=1)
        return torch.from_numpy(results)

    def _step(self, transform: Transform, images: Tensor, params: Params) -> Tensor:
        if self.gradient != "learned" or self.surrogates is None or not needs_gradient(images):
            return transform.run(images, params)
        plain = images.detach()
        return with_gradient(transform.run(plain, params), self.surrogates.pull_back(transform, plain, params), images)

    def _check(self, draw: Draw, n: int, size: Size) -> Draw:
        if (len(draw.names), tuple(draw.size)) != (n, size):
            raise InputError(
                f"draw is for {len(draw.names)} images of size {draw.size}, not {n} of size {size}; "
                "replay it on a batch like the one that it was made for"
            )
        params = {}
        for name, uses in _uses(draw.names).items():
            if name not in self.transforms:
                raise InputError(f"draw uses {name!r}, which this barrage lacks; replay it on the barrage that made it")
            params[name] = self.transforms[name].check(draw.params.get(name, {}), uses, size)
        return Draw(size, draw.names, params)


def barrages_in(model: nn.Module) -> list[Barrage]:
    return [part for part in model.modules() if isinstance(part, Barrage)]


def _choose(wanted: Iterable[str | Transform], exclude: Sequence[str]) -> dict[str, Transform]:
    entries = [wanted] if isinstance(wanted, str | Transform) else wanted
    chosen = {t.name: t for t in (entry if isinstance(entry, Transform) else built_in.get(entry) for entry in entries)}
    known = dict.fromkeys([*chosen, *(transform.group for transform in chosen.values())])
    for name in exclude:
        if name not in known:
            raise InputError(f"exclude holds {name!r}, which is no transform or group; choose from {', '.join(known)}")
    # "zoom" names both a transform and its group. The transform wins, or it could not be excluded alone.
    groups = set(exclude) - set(chosen)
    kept = {name: t for name, t in chosen.items() if name not in exclude and t.group not in groups}
    if not kept:
        raise InputError(f"transforms and exclude={list(exclude)} leave no transform; keep at least one")
    return kept


def _uses(names: list[list[str]]) -> Counter[str]:
    return Counter(name for sequence in names for name in sequence)


def _plans(names: list[list[str]]) -> list[list[tuple[str, int, int]]]:
    """Each image's steps: the transform, its row of the parameters, and the number of steps from there to the end."""
    rows: dict[str, Iterator[int]] = defaultdict(count)
    return [[(name, next(rows[name]), len(own) - place) for place, name in enumerate(own)] for own in names]


def _schedule(names: list[list[str]], most: int) -> Iterator[tuple[str, list[int], list[int]]]:
    """Batches of at most `most` images that are due for the same transform: its name, the images, and their rows.

    Images need not keep in step, and small batches cost mostly overhead, so the order aims at few and full ones.
    """
    to_come, plans = _uses(names), list(map(iter, _plans(names)))
    queues: dict[str, list[tuple[int, int, int]]] = {}
    held_up = dict.fromkeys(to_come, 0)  # The steps that the images in each queue still have before them.

    def urgency(name: str) -> float:
        return held_up[name] ** 2 / to_come[name]

    members = list(range(len(names)))
    while True:
        for image in members:
            if step := next(plans[image], None):
                name, row, steps_left = step
                queues[name] = queues.pop(name, [])
                queues[name].append((image, row, steps_left))
                held_up[name] += steps_left
        if not queues:
            return
        # Among full batches, the latest arrivals are still in the cache.
        full = (name for name in reversed(queues) if len(queues[name]) >= most)
        name = next(full, None) or max(reversed(queues), key=urgency)
        members, rows, steps = map(list, zip(*queues[name][-most:], strict=True))
        del queues[name][-most:]
        if not queues[name]:
            del queues[name]
        held_up[name] -= sum(steps)
        to_come[name] -= len(members)
        yield name, members, rows
