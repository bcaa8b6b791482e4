"""The experiments of the paper on coloured noise injection (CNI)."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from squall.attacks import PGD, NAttack
from squall.experiments.parts import Experiment, Length, Row, Scale, Setup, Training, TransferFrom

MAIN = Length("main", epochs=50)
SOURCE = Length("short", epochs=15)
TUNED = Length("tuned", epochs=10)
BRIEFLY_TUNED = Length("tuned", epochs=3)
TOKEN = Length("token", epochs=1, limit=32)
LAST: dict[str, Any] = {"validation_steps": 0, "select": "last"}
# A quarter of the short schedule's peak, which a trained network survives.
TUNING_LR = 0.05
SMOOTHING = 0.05

MAIN_ROWS = {"Adversarial training": "half-resnet20", "PNI-W": "pni-w-resnet20", "CNI-W": "cni-w-resnet20"}
OTHER_ROWS = {
    "CNI-A-a": "cni-a-resnet20",
    "CNI-W+A-a": "cni-wa-resnet20",
    "PNI-W (PNI paper)": "pni-layer-w-resnet20",
    "PNI-W+A-a (PNI paper)": "pni-layer-wa-resnet20",
}
WIDE_ROWS = {"Adversarial training": "pgd-wrn28-4", "PNI": "pni-w-wrn28-4", "IAAT": "iaat-wrn34-10"}
WIDE_CIFAR10 = {"CNI-W": "cni-w-wrn28-4", "MMA": "mma-wrn28-4", "TRADES": "trades-wrn34-10", "MART": "mart-wrn34-10"}
WIDE_CIFAR100 = {"CNI-W": "cni-w-wrn28-4-cifar100", "L2L": "l2l-wrn34-10"}


def main_run(scale: Scale, label: str, length: Length = MAIN, seed: int = 0) -> Training:
    return scale.training(MAIN_ROWS[label], length, seed, **scale.pick(LAST, LAST, {}))


def variant(scale: Scale, name: str, length: Length, **settings: Any) -> Training:
    """Another kind of noise. Below `paper` it goes on from the PNI-W model, and keeps what white noise it can."""
    if scale.name == "paper":
        return scale.training(name, length, **settings)
    return replace(scale.training(name, length, lr=TUNING_LR, **LAST, **settings), start=main_run(scale, "PNI-W"))


def under_pgd(
    scale: Scale, label: str, model: Training, steps: int = 7, radius: int = 8, published: str = "", images: int = 500
) -> Row:
    """Plain PGD, with the training attack's step of a quarter of the radius. images: how many at `small`."""
    setup = Setup(model, scale.pick(4, images, 10_000), radius)
    return Row(label, setup, PGD(steps, step_size=radius / 255 / 4), published=published)


def main_rows(scale: Scale) -> Iterator[Row]:
    for label in MAIN_ROWS:
        row = under_pgd(scale, label, main_run(scale, label), published=label, images=2000)
        yield replace(row, images=scale.pick(6, 10_000, 10_000))


def placement(scale: Scale) -> Iterator[Row]:
    yield from main_rows(scale)
    for label, name in OTHER_ROWS.items():
        yield under_pgd(scale, label, variant(scale, name, BRIEFLY_TUNED), published=label)


def black_box(scale: Scale) -> Iterator[Row]:
    source, steps = main_run(scale, "CNI-W", SOURCE, seed=1), scale.pick(2, 50, 50)
    nattack = scale.pick(NAttack(2, population=4), NAttack(100, population=50), NAttack())
    for label in MAIN_ROWS:
        setup = Setup(main_run(scale, label), scale.pick(4, 500, 10_000))
        yield Row(label, setup, TransferFrom(source, steps), published=f"{label}, transfer")
        yield Row(label, setup, TransferFrom(source, steps, scale.pick(1, 8, 8), SMOOTHING))
        yield Row(label, setup, nattack, published=f"{label}, NAttack")


def wide(recipes: Mapping[str, str], scale: Scale) -> Iterator[Row]:
    lighter: dict[str, Any] = scale.pick({}, {"batch_size": 16, **LAST}, {})  # the recipes' batches take a GPU's memory
    for label, name in sorted((WIDE_ROWS | dict(recipes)).items(), key=lambda item: "wrn34" in item[1]):
        yield under_pgd(scale, label, scale.training(name, TOKEN, **lighter), steps=10, published=label, images=4)


def rank(scale: Scale) -> Iterator[Row]:
    for size in scale.pick((0, 5), (0, 5, 20), (0, 1, 2, 5, 10, 20, 50)):
        model = variant(scale, MAIN_ROWS["CNI-W" if size else "PNI-W"], TUNED, rank=size)
        yield under_pgd(scale, "CNI-W", model, images=2000)


def radius(scale: Scale) -> Iterator[Row]:
    for size in scale.pick((8, 24), (2, 4, 8, 16, 24), (1, 2, 4, 8, 12, 16, 20, 24, 32)):
        yield under_pgd(scale, "CNI-W", main_run(scale, "CNI-W"), radius=size)


def steps(scale: Scale) -> Iterator[Row]:
    for count in scale.pick((2, 7), (7, 20, 50, 200, 1000), (7, 10, 20, 50, 100, 200, 500, 1000)):
        yield under_pgd(scale, "CNI-W", main_run(scale, "CNI-W"), steps=count)


EXPERIMENTS = (
    Experiment("cni-placement", "Where the noise goes, in ResNet-20", placement),
    Experiment("cni-black-box", "Transfer and NAttack", black_box),
    Experiment("cni-wide-cifar10", "Wide networks on CIFAR-10", partial(wide, WIDE_CIFAR10)),
    Experiment("cni-wide-cifar100", "Wide networks on CIFAR-100", partial(wide, WIDE_CIFAR100)),
    Experiment("cni-rank", "By the noise's rank", rank, "rank"),
    Experiment("cni-radius", "By radius", radius, "radius"),
    Experiment("cni-steps", "By the attack's steps", steps, "steps"),
)
