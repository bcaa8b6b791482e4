"""Training the networks whose gradients `Barrage(gradient="learned")` follows."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import TensorDataset

from squall.attacks.rules import cosine
from squall.core import validation
from squall.core.errors import InputError
from squall.data import ImageSet
from squall.defenses.barrage import Barrage
from squall.nets.surrogate import Surrogate, Surrogates
from squall.runtime import files, seeding
from squall.runtime.identity import describe, digest, image_digests, raw
from squall.training.datasets import BLOCK, FileData
from squall.training.loader import HELD_BYTES
from squall.transforms import Transform
from squall.transforms.ops import upload

Errors = dict[str, float]
CHECK_BATCHES = 4
WARM_UP, FIXED_NORMS_FROM = 0.1, 0.6  # shares of the run
LAST_PACE = 0.05  # of the learning rate, for the last layer, whose every step shows in the image


def train_surrogates(
    images: Any,
    out: str | Path,
    *,
    transforms: Iterable[str | Transform] | None = None,
    exclude: Iterable[str] = (),
    steps: int = 1000,
    batch_size: int = 32,
    lr: float = 0.01,
    seed: int = 0,
    device: str | torch.device = "cpu",
    progress: Callable[[str, Errors], None] | None = None,
) -> dict[str, Errors]:
    """Train one network for each transform to imitate it, by Adam on the mean squared error, and save them in `out`.

    `images` is an indexable data set of `(image, label)`, with `(C, H, W)` images of one size, float in [0, 1] or
    uint8. `transforms` and `exclude` are those of `Barrage`. Each network is saved when it has had its `steps`
    batches, and a second call with the same settings goes on from there.

    Returns each transform's mean squared errors on fresh draws, which `progress` is also told as they come: "error"
    of its network, and "identity_error" of leaving the image as it is. A useful surrogate has the lower one.
    """
    validation.at_least(1, steps=steps)
    validation.at_least(2, batch_size=batch_size)
    validation.positive(lr=lr)
    if not len(images):
        raise InputError("images is empty; give a data set of (image, label)")
    shape = _read(images, [0]).shape[1:]
    chosen = [t for t in Barrage(transforms=transforms, exclude=exclude).transforms.values() if t.suits(shape[0])]
    if not chosen:
        raise InputError(f"transforms all need colour, but images have shape {tuple(shape)}; choose others")

    # Decoding a batch takes longer than a GPU's step on it.
    if isinstance(images, ImageSet) and (held := FileData(images).whole(torch.arange(len(images)), HELD_BYTES)):
        images = TensorDataset(*held)
    folder = Path(out)
    torch.empty(0, device=device)  # starts a GPU, so that `seeded` finds its generator
    settings = {"images": len(images), "shape": shape, "steps": steps, "batch_size": batch_size, "lr": lr, "seed": seed}
    parts = {"data": data_digest(images), "transforms": {each.name: digest(describe(each)) for each in chosen}}
    with files.reserved(folder, settings | {"transforms": [each.name for each in chosen], "parts": parts}):
        surrogates, errors = Surrogates(shape[0], {}), {}
        if (folder / files.CONFIG).exists():
            surrogates, errors = Surrogates.load(folder), files.read_json(folder / files.CONFIG)["training"]["errors"]

        def sample() -> Tensor:
            return _read(images, torch.randint(len(images), (batch_size,)).tolist()).to(device)

        for transform in chosen:
            if transform.name not in errors:
                with (
                    seeding.seeded(seed, "surrogate", transform.name),
                    torch.inference_mode(False),
                    torch.enable_grad(),
                ):
                    net = _fit(transform, sample, steps, lr)
                    surrogates.nets[transform.name], errors[transform.name] = net, _measure(net, transform, sample)
                surrogates.save(folder, settings | {"errors": errors})
            if progress:
                progress(transform.name, errors[transform.name])
    return errors


def data_digest(images: Any) -> str:
    with seeding.seeded(0, "identity"):  # a data set may augment at random
        blocks = torch.arange(len(images)).split(BLOCK)
        return digest(raw(torch.cat([image_digests(_read(images, block.tolist())) for block in blocks])))


def _read(images: Any, indices: list[int]) -> Tensor:
    items = [images[index] for index in indices]
    if not isinstance(items[0], tuple | list):
        raise InputError(f"images holds {type(items[0]).__name__} items; give a data set of (image, label)")
    pictures = [validation.as_images(item[0][None] if hasattr(item[0], "shape") else item[0]).float() for item in items]
    if len(shapes := {tuple(picture.shape[1:]) for picture in pictures}) > 1:
        raise InputError(f"images have different shapes, {sorted(shapes)}; resize them to the model's input size")
    return torch.cat(pictures)


def _example(transform: Transform, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The network's two inputs for a fresh draw, and its target."""
    n, _, height, width = batch.shape
    params = transform.draw(n, (height, width))
    return batch, upload(transform.features(params, n, (height, width)), batch), transform.apply(batch, params)


def _fit(transform: Transform, sample: Callable[[], Tensor], steps: int, lr: float) -> Surrogate:
    batch, features, _ = _example(transform, sample())
    net = Surrogate(batch.shape[1], features.shape[1]).to(batch.device)
    optimizer = torch.optim.Adam([{"params": net.hidden.parameters()}, {"params": net.last.parameters()}])
    for step in range(steps):
        progress = (step + 0.5) / steps
        for group, pace in zip(optimizer.param_groups, (1, LAST_PACE), strict=True):
            group["lr"] = pace * lr * min(progress / WARM_UP, cosine(progress))
        # A batch's own statistics would shift every output by that batch's brightness.
        net.hidden.train(progress < FIXED_NORMS_FROM)
        net.last.eval()
        batch, features, target = _example(transform, sample())
        optimizer.zero_grad()
        F.mse_loss(net(batch, features), target).backward()
        optimizer.step()
    return net.eval()


@torch.no_grad()
def _measure(net: Surrogate, transform: Transform, sample: Callable[[], Tensor]) -> Errors:
    errors = {"error": 0.0, "identity_error": 0.0}
    for _ in range(CHECK_BATCHES):
        batch, features, target = _example(transform, sample())
        errors["error"] += float(F.mse_loss(net(batch, features), target)) / CHECK_BATCHES
        errors["identity_error"] += float(F.mse_loss(batch, target)) / CHECK_BATCHES
    return errors
