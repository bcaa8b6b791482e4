"""What a result says about how far to believe it."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    """Something that a reader should know. `doubt` is True if it says that the robust accuracy may be too high."""

    name: str
    message: str
    doubt: bool = False


@dataclass(frozen=True)
class CheckResult:
    """How a check came out, and on how many `images`. One that could not run, or crashed, is "skipped"."""

    name: str
    status: Status
    images: int
    message: str


@dataclass(frozen=True)
class AttackRun:
    """An attack that an audit ran.

    Attributes:
        budget: What it was allowed, in words.
        images: How many it attacked.
        passes: The calls of a model that it made, counted by image.
        improved: On how many images it beat all that had been found before it.
    """

    name: str
    budget: str
    images: int
    passes: int
    improved: int
