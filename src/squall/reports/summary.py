"""A result in words and rows. The page and the terminal both show these."""

from typing import NamedTuple

from squall.core.stats import Estimate
from squall.evaluation.result import Result


class Row(NamedTuple):
    title: str
    clean: Estimate | None
    attacked: Estimate | None


def verdict(result: Result) -> str:
    clean, robust = result.clean.value, result.robust.value
    if not result.trusted:
        return (
            f"The attack at {result.threat} probably failed: it left {robust:.1%} accuracy of a clean {clean:.1%}, "
            "and the true figure may be far lower."
        )
    if result.success is not None:
        return (
            f"An attack at {result.threat} reaches its target in {result.success.value:.1%} of calls, and takes "
            f"accuracy from {clean:.1%} to {robust:.1%}."
        )
    return f"Under attack at {result.threat}, accuracy goes from {clean:.1%} to {robust:.1%}."


def rows(result: Result) -> list[Row]:
    """The figures that apply to this model."""
    found = [Row("One call", result.clean, result.robust), Row("Plain PGD would claim", None, result.plain_pgd)]
    if result.success is not None:
        found.append(Row("Target reached", None, result.success))
    if result.top5:
        found.append(Row("Top five", result.top5["clean"], result.top5["robust"]))
    if result.random:
        most = max(result.retries["clean"])
        found.append(Row("Majority vote", result.vote["clean"], result.vote["robust"]))
        found.append(Row(f"{most} retries", result.retries["clean"][most], result.retries["robust"][most]))
    if "without_randomness" in result.cost:
        found.append(Row("Randomness off", result.cost["without_randomness"], None))
    if "with_known_seed" in result.cost:
        found.append(Row("Attacker knows the seed", None, result.cost["with_known_seed"]))
    return found


def scope(result: Result) -> str:
    """What was measured, in a line."""
    settings, count = result.settings, result.settings["images"]
    draws = f"{result.outcomes.attacked.shape[1]} fresh draws each" if result.random else "a model that is not random"
    attack = ", ".join(settings["attacks"]) or f"{settings['effort']} effort"
    size = " x ".join(map(str, settings["shape"][1:]))
    return f"{count:,} image{'s' * (count > 1)} of {size} pixels, {draws}; {attack}, seed {settings['seed']}"


def points(difference: Estimate) -> str:
    return f"{100 * difference.value:+.1f} points ({100 * difference.low:+.1f} to {100 * difference.high:+.1f})"


def class_name(result: Result, number: int) -> str:
    classes = result.about.get("classes") or ()
    return "no answer" if number < 0 else classes[number] if number < len(classes) else str(number)


def image_name(result: Result, row: int) -> str:
    return result.about["names"][row] if result.about.get("names") else f"image {row}"
