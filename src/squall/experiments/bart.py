"""The experiments of BaRT's appendix (Raff, Sylvester, Forsyth and McLean, CVPR 2019)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from squall.attacks import FGSM, PGD
from squall.experiments import cni
from squall.experiments.parts import Experiment, Length, Model, Row, Scale, Setup, Training

RESNET50 = "timm:resnet50.tv_in1k"
BRIEF = Length("short", epochs=8)


def plain(scale: Scale) -> Model:
    """The model before fine-tuning."""
    return scale.model or (RESNET50 if scale.name == "paper" else scale.training("clean-resnet20", BRIEF))


def tuned(scale: Scale) -> Model:
    if scale.model:
        return scale.model
    if scale.name == "paper":
        return replace(scale.training("bart-finetune", BRIEF, head="keep"), start=RESNET50)
    return replace(scale.training("bart-resnet20", BRIEF), start=plain(scale))


def setup(scale: Scale, **changes: Any) -> Setup:
    """The paper's default. A given model is taken to be a large one, which two cores can attack on few images."""
    images = scale.pick(2, 8 if scale.model else 96, 1000)
    return replace(Setup(tuned(scale), images, k=scale.pick(1, 5, 5)), **changes)


def pgd(scale: Scale, members: int = 1) -> PGD:
    return PGD(steps=members * scale.pick(2, 10, 40), draws=scale.pick(1, 2, 10))


def fgsm_and_pgd(scale: Scale, label: str, attacked: Setup) -> Iterator[Row]:
    attack = pgd(scale, attacked.members)
    yield Row(label, attacked, FGSM(draws=attack.draws), learned=True)
    yield Row(label, attacked, attack, learned=True)


def depths(scale: Scale) -> Sequence[int]:
    return scale.pick((0, 1), (0, 2, 5) if scale.model else (0, 1, 2, 5, 10), range(11))


def depth(scale: Scale) -> Iterator[Row]:
    for targeted, k in product((False, True), depths(scale)):
        yield from fgsm_and_pgd(scale, "BaRT", setup(scale, k=k, targeted=targeted))


def radius(scale: Scale) -> Iterator[Row]:
    # A given model may have a barrage of its own to switch off.
    setups = {"BaRT": setup(scale), "Undefended": setup(scale, model=plain(scale), k=0 if scale.model else None)}
    if isinstance(plain(scale), Training):  # a pretrained model has no adversarially trained twin
        setups["Adversarial training"] = setup(scale, model=cni.main_run(scale, "Adversarial training"), k=None)
    for label, size in product(setups, scale.pick((8,), (2, 4, 8, 16, 32), (2, 4, 8, 16, 24, 32))):
        yield from fgsm_and_pgd(scale, label, replace(setups[label], radius=size))


def gradients(scale: Scale) -> Iterator[Row]:
    attack = scale.pick(PGD(3, 1), PGD(10, 4), PGD(40, 40))
    for learned, k in product((True, False), depths(scale)):
        followed = setup(scale, k=k, model=tuned(scale) if k else plain(scale))
        yield Row("BaRT", followed, attack, learned, published=str(k) if learned else "")


def ensembles(scale: Scale) -> Iterator[Row]:
    sizes: Sequence[int] = scale.pick((1, 2), (1, 3), range(1, 14))
    for targeted, combine, members in product((False, True), ("softmax", "logits"), sizes):
        # One member is the same model either way, and is measured once.
        voting = setup(scale, members=members, combine=combine if members > 1 else "softmax", targeted=targeted)
        if targeted and scale.name == "paper":
            voting = replace(voting, images=2000)
        yield Row(f"By {combine}", voting, pgd(scale, members), learned=True)


def steps(scale: Scale) -> Iterator[Row]:
    counts: Sequence[int] = scale.pick((2, 4), (10, 40, 120), range(40, 521, 40))
    for learned, count in product((True, False), counts):
        yield Row("BaRT", setup(scale), replace(pgd(scale), steps=count), learned, str(count) if learned else "")


def width_and_depth(scale: Scale) -> Iterator[Row]:
    budgets: Sequence[int] = scale.pick((2,), (4,), range(3, 17))
    for targeted, budget in product((False, True), budgets):
        for members in (divisor for divisor in range(1, budget + 1) if budget % divisor == 0):
            split = setup(scale, members=members, k=budget // members, targeted=targeted)
            yield from fgsm_and_pgd(scale, f"{budget} transforms in all", split)


EXPERIMENTS = (
    Experiment("bart-gallery", "An image under each transform", lambda scale: (), measures="nothing"),
    Experiment("bart-depth", "By the number of transforms", depth, "k"),
    Experiment("bart-radius", "By radius, beside other models", radius, "radius"),
    Experiment("bart-gradient-norms", "The gradient's size", gradients, "k", "norm"),
    Experiment("bart-gradient-cosines", "Successive gradients' cosine", gradients, "k", "cosine"),
    Experiment("bart-ensembles", "By the number of members", ensembles, "members"),
    Experiment("bart-steps", "By the attack's steps", steps, "steps"),
    Experiment("bart-width-depth", "More members or more transforms", width_and_depth, "members"),
)
