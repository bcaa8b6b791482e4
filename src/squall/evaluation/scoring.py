"""The scorer: the user's own model, in its own precision, on draws that nothing else has seen."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor, nn

from squall.core import stats
from squall.core.errors import InputError
from squall.core.goals import Goal
from squall.core.validation import as_images, as_labels, at_least, check_classes
from squall.data import Batches, Chunk
from squall.models.attributes import opened
from squall.results.outcomes import NO_ANSWER
from squall.runtime.calling import Model, user_model
from squall.runtime.memory import MicroBatches, batch_size
from squall.runtime.seeding import fingerprint, seeded

TOP = 5
# The images that are read at a time for their labels.
BLOCK = 64


def score(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    draws: int = 32,
    seed: int = 0,
    restrict: bool | Sequence[int] = False,
) -> stats.Estimate:
    """The chance that one call of `model` is right, with a 95% interval for the choice of images and the draws.

    An answer that is not finite counts as wrong.

    Args:
        images: `(N, C, H, W)` in [0, 1] with `labels` `(N,)`; or a data set or loader, which is streamed; or a path.
        draws: Calls of a random model on each image.
        restrict: As for `audit`.
    """
    at_least(1, draws=draws)
    at_least(0, seed=seed)
    with seeded(seed, "data"):
        batches = Batches(opened(images, model), labels)
        example = next(batches.chunks(2)).images
        with user_model(model, example) as user:
            call, size = in_halves(user) if user.random else user, batch_size(example.to(user.device))
            goal = Goal(among=allowed_classes(restrict, batches, user.classes))

            def hits(chunk: Chunk, rows: slice) -> Tensor:
                check_classes(labels := chunk.labels[rows].cpu(), user.classes)
                with seeded(seed, "score", chunk.start + rows.start):
                    answers, _ = predict(call, chunk.images[rows].to(user.device), labels, draws, user.random, goal)
                return answers == labels[:, None]

            micro_batches, found = MicroBatches(size), []
            for chunk in batches.chunks(size):
                found += micro_batches.map(partial(hits, chunk), len(chunk.images))
    return stats.rate(torch.cat(found).numpy(), size)


def allowed_classes(
    restrict: bool | Sequence[int], batches: Batches, outputs: int, reject: int | None = None
) -> tuple[int, ...] | None:
    """The outputs that may be the answer; None for all. True stands for the classes of the labels and targets."""
    if restrict is False:
        return None
    present: set[int] = set()
    for chunk in batches.chunks(BLOCK):
        present.update(chunk.labels.tolist(), () if chunk.targets is None else chunk.targets.tolist())
    allowed = present if restrict is True else set(as_labels(restrict, len(restrict), "restrict").tolist())
    check_classes(torch.tensor([*allowed, *present]), outputs)
    if outside := present - allowed:
        raise InputError(f"the data has class {min(outside)}, which restrict leaves out; add it")
    if len(allowed) < 2:
        raise InputError("restricted to one class, the model could never be wrong; give data of two classes or more")
    return tuple(sorted(allowed | ({reject} if reject is not None else set())))


def in_halves(model: Model) -> Model:
    """`model` on half a batch at a time. That is faster in full precision, and a shared draw covers fewer images."""

    def call(images: Tensor) -> Tensor:
        size = max(batch_size(images) // 2, 8)
        return model(images) if len(images) <= size else torch.cat([model(part) for part in images.split(size)])

    return call


@torch.no_grad()
def predict(
    model: Model, images: Tensor, labels: Tensor, draws: int, random: bool, goal: Goal
) -> tuple[Tensor, Tensor]:
    """Each draw's predicted class, and whether the label is among its top five: both `(N, draws)`, on the CPU.

    A model that is not `random` is called twice, and then no more unless these images make it so.
    """
    labels, predictions, among = labels.to(images.device), [], []
    last = None
    for draw in range(draws):
        logits = goal.restricted(model(images))
        if not random:
            state = fingerprint()
            if last is not None and state == last[1] and torch.equal(logits, last[0]):
                predictions, among = predictions * draws, among * draws
                break
            last, random = (logits, state), draw > 0
        # Minus infinity is how a log of probabilities rules a class out, which is still an answer.
        finite = logits.amax(1).isfinite()
        predictions.append(logits.argmax(1).where(finite, NO_ANSWER))
        among.append((logits.topk(min(TOP, logits.shape[1])).indices == labels[:, None]).any(1) & finite)
    return torch.stack(predictions, 1).int().cpu(), torch.stack(among, 1).cpu()


def votes(model: nn.Module, images: Iterable[Tensor], draws: int, seed: int | None) -> Iterator[tuple[int, float]]:
    """For each `(C, H, W)` image, the class that `draws` calls give most often, and its share of them.

    With a `seed` every image meets the same draws, and without one they are unpredictable.
    """
    at_least(1, draws=draws)
    batches, label = (as_images(image[None]) for image in images), torch.zeros(1, dtype=torch.long)
    # A set-up costs more than a vote, and checks that the model takes the size. So images of one size share it.
    for _, alike in groupby(batches, Tensor.size):
        with user_model(model, first := next(alike), probe_randomness=False) as user:
            for batch in chain([first], alike):
                with seeded(secrets.randbits(62) if seed is None else seed, "vote"):
                    answers = predict(user, batch.to(user.device), label, draws, False, Goal())[0][0]
                winner = answers.mode().values
                yield int(winner), float((answers == winner).float().mean())
