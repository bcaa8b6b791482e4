"""A result in words and rows. The page and the terminal both show these."""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from squall.core.stats import Estimate
from squall.results.figures import Figures
from squall.results.settings import Provenance


class Row(NamedTuple):
    title: str
    clean: Estimate | None
    attacked: Estimate | None


def verdict(result: Figures) -> str:
    clean, robust = result.clean.value, result.robust.value
    attack = "The named attack" if result.settings["attacks"] else "The attack"
    if result.own_attack and any(check.name == "named_attack" and check.status == "failed" for check in result.checks):
        return (
            f"{attack} at {result.threat} is too weak: it left {robust:.1%} accuracy of a clean {clean:.1%}, and the "
            f"audit's own attacks {result.own_attack.value:.1%}."
        )
    if not result.trusted:
        failed = any(check.status == "failed" for check in result.checks) or not result.checks
        return (
            f"{attack} at {result.threat} {'may have failed' if failed else 'could not be checked'}: it left "
            f"{robust:.1%} accuracy of a clean {clean:.1%}, and the true figure may be far lower."
        )
    if result.success is not None:
        return (
            f"An attack at {result.threat} reaches its target in {result.success.value:.1%} of calls, and takes "
            f"accuracy from {clean:.1%} to {robust:.1%}."
        )
    found = f"Under attack at {result.threat}, accuracy goes from {clean:.1%} to {robust:.1%}"
    if result.wrong_accepted is not None:
        return f"{found}, and a wrong class is accepted in {result.wrong_accepted.value:.1%} of calls."
    return f"{found}."


def baseline(result: Figures) -> str:
    """Whether the defence beats the classifier inside it; nothing if there is none."""
    if result.baseline is None or (gain := result.gain_over_baseline) is None:
        return ""
    if gain.high < 0:
        answer = "The defence is less robust than"
    elif gain.low <= 0:
        answer = "The defence is not clearly more robust than"
    else:
        answer = "The defence is more robust than" if result.trusted else "This untrusted figure is above that of"
    return f"{answer} the classifier inside it, which keeps {result.baseline.value:.1%} alone: {points(gain)}."


def trust(result: Figures) -> str:
    """What the badge rests on."""
    if not result.checks:
        return "This result is from a release that did not list its checks."
    passed, count = sum(check.status == "passed" for check in result.checks), len(result.checks)
    return (
        f"Trusted: all {count} checks passed." if result.trusted else f"Not trusted: {passed} of {count} checks passed."
    )


def rows(result: Figures) -> list[Row]:
    """The figures that apply to this model."""
    found = [Row("One call", result.clean, result.robust)]
    if result.own_attack is not None:
        found.append(Row("The audit's own attacks", None, result.own_attack))
    found.append(Row("Plain PGD would claim", None, result.plain_pgd))
    for name, title in (("rejected", "Rejected"), ("wrong_accepted", "Wrong but accepted")):
        if shares := result.abstention.get(name):
            found.append(Row(title, shares["clean"], shares["robust"]))
    if result.baseline is not None:
        found.append(Row("Inner classifier alone", result.baseline_clean, result.baseline))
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


def scope(result: Figures) -> str:
    """What was measured, in a line."""
    settings, count = result.settings, result.settings["images"]
    draws = f"{result.outcomes.attacked.shape[1]} fresh draws each" if result.random else "a model that is not random"
    attack = ", ".join(settings["attacks"]) or f"{settings['effort']} effort"
    size = " x ".join(map(str, settings["shape"][1:]))
    among = settings.get("restrict")
    restricted = (
        f"; the answer is restricted to {len(among)} of the {result.about['outputs']:,} classes" if among else ""
    )
    return (
        f"{count:,} image{'s' * (count > 1)} of {size} pixels, {draws}{restricted}; {attack}, seed {settings['seed']}"
    )


def preparation(resize: Mapping[str, Any] | None, normalization: Mapping[str, list[float]] | None) -> str:
    """What is done to an image before the network sees it."""
    sized = "Images keep their size"
    if resize:
        size, scaled = (" x ".join(str(int(side / crop)) for side in resize["size"]) for crop in (1, resize["crop"]))
        sized = f"Images are scaled to {'' if resize['squash'] else 'cover '}{scaled} ({resize['interpolation']})"
        sized += "" if resize["squash"] and size == scaled else f" and cropped to {size}"
    if not normalization:
        return f"{sized}, and go to the model in [0, 1]."
    mean, std = (", ".join(f"{value:g}" for value in normalization[name]) for name in ("mean", "std"))
    return f"{sized}, and normalised with mean {mean} and std {std}."


def points(difference: Estimate) -> str:
    return f"{100 * difference.value:+.1f} points ({100 * difference.low:+.1f} to {100 * difference.high:+.1f})"


def without_folders(about: Provenance) -> Provenance:
    """The same with no absolute path, since a report gets sent to others."""
    found = about.copy()
    if "model" in about:
        found["model"] = shortened(about["model"])
    if "data" in about:
        found["data"] = shortened(about["data"])
    if "command" in about:
        with suppress(ValueError):  # words of the user's own need not be a shell's
            found["command"] = shlex.join(map(shortened, shlex.split(about["command"])))
    if (names := about.get("names")) and all(map(os.path.isabs, names)):
        top = os.path.commonpath([str(Path(name).parent) for name in names])
        found["names"] = [Path(name).relative_to(top).as_posix() for name in names]
    elif names:
        found["names"] = list(map(shortened, names))
    return found


def shortened(word: object) -> str:
    """An absolute path from the working folder if it lies within that, and else just its last part."""
    scheme, rest = re.fullmatch(r"(hf:|timm:local-dir:|)(.*)", str(word), re.DOTALL).groups()  # type: ignore[union-attr]
    if not os.path.isabs(rest):  # noqa: PTH117, as Path is slow on a million names
        return str(word)
    path, here = Path(rest), Path.cwd()
    return scheme + (
        path.relative_to(here).as_posix() if path.is_relative_to(here) and here != here.parent else f".../{path.name}"
    )


def class_name(result: Figures, number: int) -> str:
    classes = result.about.get("classes") or ()
    return "no answer" if number < 0 else classes[number] if number < len(classes) else str(number)


def image_name(result: Figures, row: int) -> str:
    return result.about["names"][row] if result.about.get("names") else f"image {row}"
