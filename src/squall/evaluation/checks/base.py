"""What a check is. Each one is a file that holds its measurement, its threshold and its words."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from squall.core.threats import Threat
from squall.evaluation.search import Search
from squall.evaluation.setup import Setup
from squall.results.findings import Status
from squall.results.outcomes import Outcomes

OWN_ATTACK = (
    "Write an attack for this defence, with a loss or a surrogate of your own, and pass its images as candidates"
)


@dataclass(frozen=True)
class Evidence:
    """What a check measured. The fields of a subclass are tensors with a number for each image that it was given."""


@dataclass(frozen=True)
class NotRun:
    """Returned in place of evidence by a check that cannot run. The result is then not trusted."""

    reason: str


@dataclass(frozen=True)
class Verdict:
    """A check's conclusion.

    Attributes:
        finding: The name of the finding to report. It casts doubt unless the check passed.
        images: How many the verdict rests on, if not those that were measured.
    """

    status: Status
    message: str
    finding: str | None = None
    images: int | None = None


@dataclass(frozen=True)
class Audit:
    """The whole audit, for a check to draw its conclusion in.

    Attributes:
        resisted: The share of scoring calls that denied the goal of the audit's own attacks.
    """

    setup: Setup
    threat: Threat
    outcomes: Outcomes
    resisted: float

    @property
    def repair_errors(self) -> str:
        """A sentence on the repairs that raised an error, which is not the same as finding no gradient."""
        causes = defaultdict(list)
        for name, error in self.setup.diagnosis.failed_repairs.items():
            causes[error].append(name)
        listed = "; ".join(f"under {', '.join(names)} ({error})" for error, names in causes.items())
        return f" The model or the repair raised an error {listed}." if causes else ""

    @property
    def advice(self) -> str:
        return "Audit again with more effort" if not self.setup.budget.escalates else OWN_ATTACK


class Check[E: Evidence](ABC):
    """A test of whether the attack failed, rather than the defence held.

    Attributes:
        name: As results list it.
        evidence: The type that `measure` returns.
        sampled: It is given a sample of the images that resisted. Otherwise it is given all, right after the attacks.
        about_attack: It passes in any case if the attack has left nearly nothing.
    """

    name: ClassVar[str]
    evidence: ClassVar[type[Evidence]] = Evidence
    sampled: ClassVar[bool] = False
    about_attack: ClassVar[bool] = True

    def applies(self, setup: Setup) -> bool:
        """A check that does not apply is not listed."""
        return True

    def measure(self, search: Search, rows: Tensor) -> E | NotRun:
        """The evidence for these rows of one batch. A check that reads only the diagnosis or the scores needs none."""
        return Evidence()  # type: ignore[return-value]

    @abstractmethod
    def conclude(self, evidence: E, audit: Audit) -> Verdict:
        """From the evidence of all batches together."""


def exceeds(values: Tensor, limit: float) -> bool:
    """Whether the mean is above `limit`, and above zero by two standard errors."""
    return len(values) > 1 and bool(values.mean() > max(limit, 2 * float(values.std()) / len(values) ** 0.5))
