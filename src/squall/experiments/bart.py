"""The experiments of BaRT's appendix (Raff, Sylvester, Forsyth and McLean, CVPR 2019)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from squall.attacks import FGSM, PGD
from squall.experiments import cni
from squall.experiments.parts import Experiment, Length, Model, Row, Scale, Setup, Training

RESNET50 = "timm:resnet50.tv_in1k"
PLAIN, TUNING = Length("main", epochs=20), Length("main", epochs=80)
# A barrage runs each transform once a batch, so large batches train much faster under it.
LARGE_BATCHES: dict[str, Any] = {"batch_size": 512, "lr": 0.3}


def plain(scale: Scale) -> Model:
    """The model before fine-tuning."""
    return scale.model or (RESNET50 if scale.name == "paper" else scale.training("clean-resnet20", PLAIN, **cni.LAST))


def tuned(scale: Scale) -> Model:
    if scale.model:
        return scale.model
    if scale.name == "paper":
        return replace(scale.training("bart-finetune", TUNING, head="keep"), start=RESNET50)
    return replace(
        scale.training("bart-resnet20", TUNING, **cni.LAST, **scale.pick({}, LARGE_BATCHES, {})), start=plain(scale)
    )


def too_large(scale: Scale) -> bool:
    """At `small` a given model is taken to be a large one: few images, short attacks, and no surrogates of its size."""
    return scale.name == "small" and bool(scale.model)


def aims(scale: Scale) -> Sequence[bool]:
    return (False,) if scale.name == "small" else (False, True)


def learned_in_sweeps(scale: Scale) -> bool:
    """On a CPU a pass through surrogates costs ten exact ones, so at `small` only `bart-steps` and `bart-depth` pay."""
    return scale.name != "small"


def learned_or_not(scale: Scale) -> Sequence[bool]:
    return (False,) if too_large(scale) else (True, False)


def setup(scale: Scale, images: int = 200, **changes: Any) -> Setup:
    """The paper's default. images: how many at `small`."""
    images = 8 if too_large(scale) else scale.pick(2, images, 1000)
    return replace(Setup(tuned(scale), images, k=scale.pick(1, 5, 5)), **changes)


def pgd(scale: Scale, members: int = 1) -> PGD:
    steps, draws = (10, 2) if too_large(scale) else scale.pick((2, 1), (40, 10), (40, 10))
    return PGD(steps=members * steps, draws=draws)


def fgsm_and_pgd(scale: Scale, label: str, attacked: Setup, learned: bool) -> Iterator[Row]:
    attack = pgd(scale, attacked.members)
    yield Row(label, attacked, FGSM(draws=attack.draws), learned)
    yield Row(label, attacked, attack, learned)


def depths(scale: Scale) -> Sequence[int]:
    return scale.pick((0, 1), (0, 2, 5) if scale.model else (0, 2, 5, 10), range(11))


def depth(scale: Scale) -> Iterator[Row]:
    for targeted, k in product(aims(scale), depths(scale)):
        yield from fgsm_and_pgd(scale, "BaRT", setup(scale, k=k, targeted=targeted), not too_large(scale))


def radius(scale: Scale) -> Iterator[Row]:
    # A given model may have a barrage of its own to switch off.
    setups = {"BaRT": setup(scale), "Undefended": setup(scale, model=plain(scale), k=0 if scale.model else None)}
    if isinstance(plain(scale), Training):  # a pretrained model has no adversarially trained counterpart
        setups["Adversarial training"] = setup(scale, model=cni.main_run(scale, "Adversarial training"), k=None)
    for label, size in product(setups, scale.pick((8,), (2, 4, 8, 16), (2, 4, 8, 16, 24, 32))):
        yield from fgsm_and_pgd(scale, label, replace(setups[label], radius=size), learned_in_sweeps(scale))


def gradients(scale: Scale) -> Iterator[Row]:
    attack = scale.pick(PGD(3, 1), PGD(10, 4), PGD(40, 40))
    for learned, k in product(learned_or_not(scale), depths(scale)):
        followed = setup(scale, 64, k=k, model=tuned(scale) if k else plain(scale))
        yield Row("BaRT", followed, attack, learned, published=str(k) if learned or too_large(scale) else "")


def ensembles(scale: Scale) -> Iterator[Row]:
    sizes: Sequence[int] = scale.pick((1, 2), (1, 2), range(1, 14))
    for targeted, combine, members in product(aims(scale), ("softmax", "logits"), sizes):
        # One member is the same model either way, and is measured once.
        voting = setup(scale, members=members, combine=combine if members > 1 else "softmax", targeted=targeted)
        if targeted and scale.name == "paper":
            voting = replace(voting, images=2000)
        yield Row(f"By {combine}", voting, pgd(scale, members), learned_in_sweeps(scale))


def steps(scale: Scale) -> Iterator[Row]:
    counts: Sequence[int] = scale.pick((2, 4), (10, 40), range(40, 521, 40))
    attacked = setup(scale, 500)
    for learned, count in product(learned_or_not(scale), counts):
        yield Row("BaRT", attacked, replace(pgd(scale), steps=count), learned, str(count) if learned else "")


def width_and_depth(scale: Scale) -> Iterator[Row]:
    budgets: Sequence[int] = scale.pick((2,), (4,), range(3, 17))
    for targeted, budget in product(aims(scale), budgets):
        for members in (divisor for divisor in range(1, budget + 1) if budget % divisor == 0):
            split = setup(scale, members=members, k=budget // members, targeted=targeted)
            yield from fgsm_and_pgd(scale, f"{budget} transforms in all", split, learned_in_sweeps(scale))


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
