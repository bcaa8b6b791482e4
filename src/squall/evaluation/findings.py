"""Signs that the attack failed, rather than that the defence held. Each names its cause and what to do next."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from squall.evaluation.diagnosis import Diagnosis
from squall.evaluation.efforts import Effort
from squall.evaluation.outcomes import Outcomes
from squall.evaluation.scoring import NO_ANSWER
from squall.evaluation.search import NOTHING_LEFT, WANTED_SIGNAL

# A gradient is faithful while the gain that it predicts and the real gain are within this factor.
FAITHFUL = 0.6

REPAIRS = {
    "straight-through": "passed gradients straight through its rounding, casts and thresholds",
    "reattach": "kept the gradient that it detaches or switches off",
    "bridge": "treated the steps in front of its network as the identity",
    "bypass": "treated its custom modules without weights as the identity or a ReLU",
    "tap": "read the logits from before its last steps",
}
GRADIENTS = {"usable": "misleading", "zero": "zero", "non-finite": "NaN or infinite", "missing": "unavailable"}
OWN_ATTACK = "Write an attack for this defence, by passing a loss or a surrogate to one of squall.attacks"


@dataclass(frozen=True)
class Finding:
    """`doubt` is True when the finding says that the robust accuracy is probably too high."""

    name: str
    message: str
    doubt: bool = False


def find(diagnosis: Diagnosis, outcomes: Outcomes, effort: Effort, *, classes: int, train_mode: bool) -> list[Finding]:
    """All findings, those that cast doubt first."""
    beaten = outcomes.resisted.mean() < NOTHING_LEFT
    found = [
        *about_the_model(diagnosis, train_mode),
        *about_the_answers(outcomes, classes),
        *(() if beaten else about_the_attack(diagnosis, outcomes.evidence, effort)),
    ]
    return sorted(found, key=lambda finding: not finding.doubt)


def about_the_model(diagnosis: Diagnosis, train_mode: bool) -> Iterator[Finding]:
    if train_mode:
        yield Finding(
            "train_mode",
            "The model is in train mode. Its BatchNorm layers used their stored statistics, and train-only noise such "
            "as dropout stayed on. Call model.eval() first, unless it is deployed this way.",
        )
    if diagnosis.randomness == "frozen":
        yield Finding(
            "frozen_randomness",
            "The model reseeds its generator, so every call replays one draw, and it was attacked as the deterministic "
            "model that it is. Remove the seeding from its forward pass to get a random defence.",
        )
    if diagnosis.batch_dependent:
        yield Finding(
            "batch_dependent",
            "An image's answer depends on the other images in its batch, which the attacks do not exploit and an "
            "attacker may. Use stored statistics in place of those of the batch, or call the model an image at a time.",
            doubt=True,
        )
    if diagnosis.output != "logits":
        what = "probabilities" if diagnosis.output == "probabilities" else "logits on an extreme scale"
        yield Finding(
            "disguised_logits",
            f"The model returns {what}, on which cross-entropy attacks stall. The audit's own attack climbs the margin "
            "and does not depend on the scale. Return plain logits before using other tools on this model.",
        )
    if not diagnosis.views:
        yield Finding(
            "no_gradient",
            f"The model's gradient is {GRADIENTS[diagnosis.gradient]} and no repair gave one, so only black-box "
            f"attacks could work, which are weaker. {OWN_ATTACK}, or give a similar model to transfer from.",
            doubt=True,
        )
    elif view := diagnosis.views[0]:
        yield Finding(
            "gradient_repaired",
            f"The model's own gradient is {GRADIENTS[diagnosis.gradient]}, so the attack "
            f"{' and '.join(REPAIRS[name] for name in view)}. Hiding a gradient is no defence: expect tools that do "
            "not repair it to report too high an accuracy.",
        )
    elif diagnosis.gradient == "non-finite":
        yield Finding(
            "non_finite_gradient",
            "Parts of the gradient are NaN or infinite, and the attack could not move those pixels. Look for a square "
            "root, logarithm or division at zero, and keep its argument away from zero.",
            doubt=True,
        )


def about_the_answers(outcomes: Outcomes, classes: int) -> Iterator[Finding]:
    labels, clean = outcomes.labels[:, None], outcomes.clean
    if broken := int((np.concatenate([clean, outcomes.attacked], 1) == NO_ANSWER).any(1).sum()):
        yield Finding(
            "non_finite_logits",
            f"The model gave NaN or infinite logits for {broken} of the {len(labels)} images, and those calls count as "
            "mistakes. Attacks cannot steer by such logits: find the overflow or division by zero, and audit again.",
            doubt=True,
        )
    accuracy, shifted = (clean == labels).mean(), (clean == labels - 1).mean()
    if labels.min() >= 1 and len(labels) >= 4 and shifted > max(2 * accuracy, 0.3):
        yield Finding(
            "labels_from_one",
            f"Clean accuracy is {accuracy:.1%}, and would be {shifted:.1%} if each label were one less. The labels "
            "seem to be counted from 1: subtract 1, and audit again.",
        )
    if len(labels) >= 8 and accuracy < 0.1 + 0.9 / classes:
        yield Finding(
            "near_chance",
            f"Clean accuracy is {accuracy:.1%}, near the {1 / classes:.1%} of guessing. Check that the model does its "
            "own normalisation (or give --mean and --std), and that the labels follow the order of its outputs.",
        )


def about_the_attack(
    diagnosis: Diagnosis, evidence: Mapping[str, NDArray[np.float32]], effort: Effort
) -> Iterator[Finding]:
    def seen(name: str) -> NDArray[np.float32]:
        values = evidence.get(name, np.empty(0, np.float32))
        return values[~np.isnan(values)]

    def mean(name: str) -> float:
        return float(seen(name).mean()) if len(seen(name)) else 0.0

    more = OWN_ATTACK if effort.portfolio else "Audit again with more effort"
    if diagnosis.views and mean("stuck") > NOTHING_LEFT:
        yield Finding(
            "zero_gradient",
            f"The gradient is zero at {mean('stuck'):.0%} of the images, which were left to black-box attacks. Look "
            f"for a step that saturates. {OWN_ATTACK}.",
            doubt=True,
        )
    if mean("budget") and diagnosis.coherence * effort.steps < WANTED_SIGNAL * (1 if effort.escalates else 1 / 2):
        short = diagnosis.coherence * mean("budget") < WANTED_SIGNAL / 2
        yield Finding(
            "noisy_gradient",
            f"Only {diagnosis.coherence:.1%} of one draw's gradient is common to the others. The attack had "
            f"{mean('budget'):.0f} passes an image, "
            + (f"too few to average the noise out. {more}." if short else "enough to average the noise out.")
            + " PGD with few draws overrates such a model.",
            doubt=short,
        )
    if exceeds(seen("last gain"), effort.tolerance):
        yield Finding(
            "not_converged",
            f"The attack's last round still took {100 * mean('last gain'):.1f} points of accuracy. {more}.",
            doubt=True,
        )
    elif exceeds(seen("extra gain"), effort.tolerance):
        yield Finding(
            "slow_convergence",
            f"The attack had not converged within its usual budget, so it went on, and took a further "
            f"{100 * mean('extra gain'):.1f} points. Give any other attack on this model many steps.",
        )
    predicted, actual = seen("predicted gain"), seen("actual gain")
    if exceeds(FAITHFUL * predicted - actual, 0) or exceeds(FAITHFUL * actual - predicted, 0):
        yield Finding(
            "inexact_gradient",
            f"On images that resisted, the attack's gradient promised {predicted.mean():.3g} of margin and the attack "
            f"gained {actual.mean():.3g}, so that gradient is not the model's true slope. {OWN_ATTACK}.",
            doubt=True,
        )
    if mean("unbounded") > 0.3:
        yield Finding(
            "survives_unbounded",
            f"The images that resisted keep {mean('unbounded'):.0%} accuracy when the attack may change them at will, "
            "which no working attack allows. Check that the model's answer and gradient depend on its input.",
            doubt=True,
        )
    for name in evidence:
        rival = name.removeprefix("beaten by ")
        if rival != name and mean(name) >= 0.5:
            yield Finding(
                {"black box": "black_box_wins", "transfer": "transfer_wins"}.get(rival, "other_gradient_wins"),
                f"A brief attack by {rival} did clearly better than the main attack on {seen(name).sum():.0f} of "
                f"{len(seen(name))} images that resisted, so the main attack is misled or too weak. {more}.",
                doubt=True,
            )


def exceeds(values: NDArray[np.float32], limit: float) -> bool:
    """Whether the mean is above `limit`, and above zero by more than chance."""
    return len(values) > 1 and bool(values.mean() > max(limit, 2 * values.std(ddof=1) / len(values) ** 0.5))
