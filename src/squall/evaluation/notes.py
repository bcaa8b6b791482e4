"""Findings that cast no doubt on the figure, but that a reader should know."""

from collections.abc import Iterator

from squall.attacks.repairs import REPAIRS
from squall.evaluation.checks.gradient import STATES
from squall.results.diagnosis import Diagnosis
from squall.results.findings import Finding
from squall.results.outcomes import Outcomes

# Fewer images than this say nothing about the labels.
LEAST_IMAGES = 8
# Accuracy is near chance if it is less than this share of the way from guessing to always right.
NEAR_CHANCE = 0.1
# The labels less one must fit this well, and twice as well as the labels, to point to counting from 1.
SHIFTED_FIT = 0.3


def about_the_model(diagnosis: Diagnosis) -> Iterator[Finding]:
    if diagnosis.train_mode:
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
    if diagnosis.output != "logits":
        what = "probabilities" if diagnosis.output == "probabilities" else "logits on an extreme scale"
        yield Finding(
            "disguised_logits",
            f"The model returns {what}, on which cross-entropy attacks stall. The audit's own attack maximises the "
            "margin and does not depend on the scale. Return plain logits before using other tools on this model.",
        )
    if diagnosis.gradients and not (main := diagnosis.gradients[0]).own:
        done = (
            "followed the classifier inside it" if main.inner else " and ".join(REPAIRS[n].words for n in main.repairs)
        )
        if any(each.own and each.verified for each in diagnosis.gradients):
            words = f"The model's own gradient is true, but another predicts the model better, so the attack {done}."
        else:
            words = (
                f"The model's own gradient is {STATES[diagnosis.gradient]}, so the attack {done}. Hiding a gradient "
                "is no defence: expect tools that do not repair it to report too high an accuracy."
            )
        yield Finding("gradient_repaired", words)


def about_the_labels(outcomes: Outcomes, classes: int) -> Iterator[Finding]:
    labels, clean = outcomes.labels[:, None], outcomes.clean
    accuracy, shifted = (clean == labels).mean(), (clean == labels - 1).mean()
    if labels.min() >= 1 and len(labels) >= LEAST_IMAGES / 2 and shifted > max(2 * accuracy, SHIFTED_FIT):
        yield Finding(
            "labels_from_one",
            f"Clean accuracy is {accuracy:.1%}, and would be {shifted:.1%} if each label were one less. The labels "
            "seem to be counted from 1: subtract 1, and audit again.",
        )
    if len(labels) >= LEAST_IMAGES and accuracy < NEAR_CHANCE + (1 - NEAR_CHANCE) / classes:
        yield Finding(
            "near_chance",
            f"Clean accuracy is {accuracy:.1%}, near the {1 / classes:.1%} of guessing. Check that the model does its "
            "own normalisation (or give --mean and --std), and that the labels follow the order of its outputs.",
        )
