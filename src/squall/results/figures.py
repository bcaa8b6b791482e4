"""Every figure of an audit, worked out from what happened to each image."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from squall.core import stats
from squall.core.errors import InputError
from squall.core.stats import Estimate
from squall.core.threats import StoredThreat, Threat
from squall.results.diagnosis import Diagnosis
from squall.results.findings import AttackRun, CheckResult, Finding
from squall.results.outcomes import WITH_KNOWN_SEED, WITHOUT_RANDOMNESS, Outcomes
from squall.results.settings import Provenance, Settings
from squall.runtime import files

# With fewer classes than this, being among the first five says little.
MANY_CLASSES = 20


@dataclass(eq=False, repr=False)
class Figures:
    """Accuracies are for one call, in [0, 1], each with a 95% interval.

    `robust` is an upper bound: it is the accuracy that the attacks which were tried have left.

    Attributes:
        settings: All that decides the figures.
        about: Names and provenance, which decide none.
        findings: What a reader should know, those that cast doubt first.
        checks: Every check, with its status. Empty in a result of the first release.
        attacks: Every attack that ran, with its budget. Likewise.
        extras: The report's examples and progress curve.
        device: Where `adversarial` goes.
        folder: Where the result was saved, if it was.
    """

    threat: Threat | StoredThreat
    settings: Settings
    about: Provenance
    diagnosis: Diagnosis
    findings: list[Finding]
    checks: list[CheckResult]
    attacks: list[AttackRun]
    outcomes: Outcomes
    extras: dict[str, Tensor]
    read_adversarial: Callable[[], Iterator[Tensor]]
    device: torch.device | str = "cpu"
    folder: Path | None = None

    @property
    def trusted(self) -> bool:
        """True if every check ran and passed. Each one that did not has a finding that casts doubt."""
        return not any(finding.doubt for finding in self.findings)

    @cached_property
    def adversarial(self) -> Tensor:
        """The images that were scored, in the order and shape of those given."""
        return torch.cat(list(self.read_adversarial())).to(self.device)

    @property
    def random(self) -> bool:
        return self.diagnosis.random or bool((self.outcomes.attacked != self.outcomes.attacked[:, :1]).any())

    @property
    def class_count(self) -> int:
        """The outputs that could be the answer."""
        return len(self.settings.get("restrict") or range(self.about["outputs"]))

    @property
    def resisted(self) -> NDArray[np.bool_]:
        """Whether each scoring call denied the attacker's goal, `(N, draws)`."""
        return self.outcomes.resisted(self.outcomes.attacked, self.settings.get("reject"))

    def accuracy(self, answers: Any) -> Estimate | None:
        return None if answers is None else self.rate(self.outcomes.hits(answers))

    def paired(self, first: Any, second: Any) -> Estimate:
        """The accuracy of the `first` answers less that of the `second`."""
        size = self.settings["batch_size"]
        return stats.difference(self.outcomes.hits(first), size, self.outcomes.hits(second), size)

    def rate(self, hits: stats.Array, retries: int = 1) -> Estimate:
        """The chance that this many calls all hit."""
        size = self.settings["batch_size"]
        found = stats.rate(hits, size) if retries == 1 else stats.retry_rate(hits, retries, size)
        if not (self.diagnosis.shared_draws and (hits == hits[0, 0]).all()):
            return found
        alike = stats.unanimous(bool(hits[0, 0]), hits.shape[1] * -(-len(hits) // size), retries)
        return Estimate(found.value, min(found.low, alike.low), max(found.high, alike.high))

    @cached_property
    def clean(self) -> Estimate:
        """The chance that one call is right on the images as given."""
        return self.rate(self.outcomes.hits(self.outcomes.clean))

    @cached_property
    def robust(self) -> Estimate:
        """The chance that one call is right under attack."""
        return self.rate(self.outcomes.hits(self.outcomes.attacked))

    @cached_property
    def plain_pgd(self) -> Estimate:
        """What PGD with ten steps of one draw, on the model's own gradient, would have claimed."""
        return self.rate(self.outcomes.hits(self.outcomes.plain))

    @cached_property
    def success(self) -> Estimate | None:
        """In a targeted audit, the chance that a call gives the target."""
        return None if self.outcomes.targets is None else self.rate(~self.resisted)

    @cached_property
    def own_attack(self) -> Estimate | None:
        """Where `robust` is a named attack's figure, the accuracy that the audit's own attacks leave."""
        return self.accuracy(self.outcomes.own)

    @cached_property
    def baseline(self) -> Estimate | None:
        """The robust accuracy of the classifier inside the defence, if there is one."""
        return self.accuracy(self.outcomes.baseline)

    @cached_property
    def baseline_clean(self) -> Estimate | None:
        """Its clean accuracy."""
        return self.accuracy(self.outcomes.baseline_clean)

    @cached_property
    def gain_over_baseline(self) -> Estimate | None:
        """`robust` less `baseline`, with an interval that is paired by image."""
        baseline = self.outcomes.baseline
        return None if baseline is None else self.paired(self.outcomes.attacked, baseline)

    @cached_property
    def abstention(self) -> dict[str, dict[str, Estimate]]:
        """With `reject`: the shares "rejected" and "wrong_accepted", each under "clean" and "robust"."""
        if (reject := self.settings.get("reject")) is None:
            return {}
        both = {"clean": self.outcomes.clean, "robust": self.outcomes.attacked}
        wrong = {name: ~self.outcomes.hits(answers) & (answers != reject) for name, answers in both.items()}
        return {
            "rejected": {name: self.rate(answers == reject) for name, answers in both.items()},
            "wrong_accepted": {name: self.rate(hits) for name, hits in wrong.items()},
        }

    @property
    def rejected(self) -> Estimate | None:
        """With `reject`: the chance that the model abstains under attack."""
        return self.abstention["rejected"]["robust"] if self.abstention else None

    @property
    def wrong_accepted(self) -> Estimate | None:
        """With `reject`: the chance that it gives a wrong class under attack."""
        return self.abstention["wrong_accepted"]["robust"] if self.abstention else None

    @cached_property
    def top5(self) -> dict[str, Estimate]:
        """Under "clean" and "robust"; empty where there are few classes."""
        both = {"clean": self.outcomes.clean_top5, "robust": self.outcomes.attacked_top5}
        return {name: self.rate(hits) for name, hits in both.items() if self.class_count >= MANY_CLASSES}

    @cached_property
    def vote(self) -> dict[str, Estimate]:
        """Accuracy of the most frequent answer over all draws, under "clean" and "robust"."""
        outcomes = self.outcomes
        both = {"clean": outcomes.clean, "robust": outcomes.attacked if outcomes.voted is None else outcomes.voted}

        def majority(votes: stats.Array, rows: slice) -> stats.Floats:
            return stats.plurality(votes, outcomes.labels[rows])

        return {name: stats.over_draws(majority, votes, self.settings["batch_size"]) for name, votes in both.items()}

    def with_retries(self, retries: int, *, clean: bool = False) -> Estimate:
        """Accuracy when the same image may be submitted `retries` times and one mistake is enough."""
        hits = self.outcomes.hits(self.outcomes.clean if clean else self.outcomes.attacked)
        if not 1 <= retries <= hits.shape[1]:
            raise InputError(
                f"retries={retries} cannot be estimated from {hits.shape[1]} draws; ask for 1 to that many"
            )
        return self.rate(hits, retries)

    @cached_property
    def retries(self) -> dict[str, dict[int, Estimate]]:
        """The retry curves at 1, 2, 4, ... submissions, under "clean" and "robust"."""
        draws = {"clean": self.outcomes.clean.shape[1], "robust": self.outcomes.attacked.shape[1]}
        return {
            name: {2**k: self.with_retries(2**k, clean=name == "clean") for k in range(count.bit_length())}
            for name, count in draws.items()
        }

    @cached_property
    def cost(self) -> dict[str, Estimate]:
        """Where they could be measured: clean accuracy "without_randomness", and robust accuracy "with_known_seed"."""
        found = {}
        for name, key in (("without_randomness", WITHOUT_RANDOMNESS), ("with_known_seed", WITH_KNOWN_SEED)):
            if (values := self.outcomes.evidence.get(key)) is not None:
                found[name] = stats.proportion(values[~np.isnan(values)].astype(np.float64))
        return found

    def to_json(self) -> dict[str, Any]:
        """What result.json holds, less the per-image names."""

        def plain(value: Any) -> Any:
            if isinstance(value, dict):
                return {str(key): plain(part) for key, part in value.items()}
            return None if value is None else asdict(value)

        figures = ["clean", "robust", "plain_pgd", "success", "top5", "vote", "retries", "cost", "own_attack"]
        figures += ["baseline", "baseline_clean", "gain_over_baseline", "rejected", "wrong_accepted"]
        return {
            "format": files.FORMAT,
            "images": len(self.outcomes.labels),
            "threat": self.settings["threat"],
            **{name: plain(getattr(self, name)) for name in figures},
            "findings": [asdict(finding) for finding in self.findings],
            "checks": [asdict(check) for check in self.checks],
            "attacks": [asdict(attack) for attack in self.attacks],
            "trusted": self.trusted,
            "settings": self.settings,
            "diagnosis": self.diagnosis.to_json(),
            "about": {key: value for key, value in self.about.items() if key != "names"},
        }
