"""The scorer: the user's own model, in its own precision, on draws that nothing else has seen."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from squall.core import stats
from squall.core.validation import as_images, at_least, check_classes
from squall.data import Batches
from squall.runtime.calling import Model, checked, device_and_dtype, first_call, randomness, restoring
from squall.runtime.memory import MicroBatches, batch_size
from squall.runtime.seeding import fingerprint, seeded

NO_ANSWER = -1
TOP = 5
PROBE_CALLS = 16


def score(model: nn.Module, images: Any, labels: Any = None, *, draws: int = 32, seed: int = 0) -> stats.Estimate:
    """The chance that one call of `model` is right, with a 95% interval for the choice of images and the draws.

    images: `(N, C, H, W)` in [0, 1] with `labels` `(N,)`; or a data set or loader, which is streamed.
    An answer that is not finite counts as wrong.
    """
    at_least(1, draws=draws)
    at_least(0, seed=seed)
    with restoring(model), seeded(seed, "data"):
        batches = Batches(images, labels)
        example = next(batches.chunks(2)).images
        device, dtype = device_and_dtype(model, example)
        call, example = checked(model, dtype), example.to(device)
        with seeded(seed, "probe"):
            classes = first_call(call, example).shape[1]
            random = randomness(call, example, PROBE_CALLS) == "fresh"
        call = in_halves(call) if random else call
        size, hits = batch_size(example), []
        micro_batches = MicroBatches(size)
        for chunk in batches.chunks(size):
            check_classes(chunk.labels, classes)

            def real(rows: slice, chunk: Any = chunk) -> Tensor:
                with seeded(seed, "score", chunk.start + rows.start):
                    answers, _ = predict(call, chunk.images[rows].to(device), chunk.labels[rows], draws, random)
                return answers == chunk.labels[rows, None]

            hits += micro_batches.map(real, len(chunk.images))
    return stats.rate(torch.cat(hits).numpy(), size)


def in_halves(model: Model) -> Model:
    """`model` on half a batch at a time. That is faster in full precision, and a shared draw covers fewer images."""

    def call(images: Tensor) -> Tensor:
        size = max(batch_size(images) // 2, 8)
        return model(images) if len(images) <= size else torch.cat([model(part) for part in images.split(size)])

    return call


@torch.no_grad()
def predict(model: Model, images: Tensor, labels: Tensor, draws: int, random: bool) -> tuple[Tensor, Tensor]:
    """Each draw's predicted class, and whether the label is among its top five: both `(N, draws)`, on the CPU.

    A model that is not `random` is called twice, and then no more unless these images make it so.
    """
    labels, predictions, among = labels.to(images.device), [], []
    last = None
    for draw in range(draws):
        logits = model(images)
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


def vote(model: nn.Module, image: Tensor, draws: int, seed: int) -> tuple[int, float]:
    """The class that `draws` calls on one `(C, H, W)` image give most often, and its share of them."""
    at_least(1, draws=draws)
    with restoring(model), seeded(seed, "vote"):
        images = as_images(image[None])
        device, dtype = device_and_dtype(model, images)
        call = partial(first_call, checked(model, dtype))
        answers = predict(call, images.to(device), torch.zeros(1, dtype=torch.long), draws, random=False)[0][0]
    winner = answers.mode().values
    return int(winner), float((answers == winner).float().mean())
