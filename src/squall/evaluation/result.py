"""The result of an audit: its figures, and the folder that stores it."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from squall.core import stats, threats
from squall.core.stats import Estimate
from squall.evaluation.diagnosis import Diagnosis
from squall.evaluation.findings import Finding
from squall.evaluation.outcomes import Outcomes
from squall.evaluation.records import read_images, write_images
from squall.runtime import files

SUMMARY, OUTCOMES, ADVERSARIAL = "result.json", "outcomes.safetensors", "adversarial.safetensors"
WRITES = (SUMMARY, OUTCOMES, ADVERSARIAL, "report.html", "per_image.csv", "adversarial", "unfinished", "plan.json")
MANY_CLASSES = 20


@dataclass(eq=False, repr=False)
class Result:
    """Accuracies are for one call, in [0, 1], each with a 95% interval. `robust` is an upper bound: it is what the
    attacks that were tried left standing.

    settings: all that decides the figures. about: names and provenance, which decide none.
    extras: the report's examples and progress curve. device: where `adversarial` goes.
    folder: where the result was saved, if it was.
    """

    settings: dict[str, Any]
    about: dict[str, Any]
    diagnosis: Diagnosis
    findings: list[Finding]
    outcomes: Outcomes
    extras: dict[str, Tensor]
    read_adversarial: Callable[[], Iterator[Tensor]]
    device: torch.device | str = "cpu"
    folder: Path | None = None

    def __repr__(self) -> str:
        return f"<Result at {self.threat}: clean {self.clean}, robust {self.robust}, trusted={self.trusted}>"

    @property
    def threat(self) -> threats.Threat:
        return threats.named(**self.settings["threat"])

    @property
    def trusted(self) -> bool:
        """False when a finding says that `robust` is probably too high."""
        return not any(finding.doubt for finding in self.findings)

    @cached_property
    def adversarial(self) -> Tensor:
        """The images that were scored, in the order and shape of those given."""
        return torch.cat(list(self.read_adversarial())).to(self.device)

    @property
    def random(self) -> bool:
        return self.diagnosis.random or bool((self.outcomes.attacked != self.outcomes.attacked[:, :1]).any())

    def rate(self, hits: stats.Array) -> Estimate:
        return stats.rate(hits, self.settings["batch_size"])

    @cached_property
    def clean(self) -> Estimate:
        return self.rate(self.outcomes.hits(self.outcomes.clean))

    @cached_property
    def robust(self) -> Estimate:
        return self.rate(self.outcomes.hits(self.outcomes.attacked))

    @cached_property
    def plain_pgd(self) -> Estimate:
        """What PGD with ten steps of one draw, on the model's own gradient, would have claimed."""
        return self.rate(self.outcomes.hits(self.outcomes.plain))

    @cached_property
    def success(self) -> Estimate | None:
        """In a targeted audit, the chance that a call gives the target."""
        return None if self.outcomes.targets is None else self.rate(~self.outcomes.resisted)

    @cached_property
    def top5(self) -> dict[str, Estimate]:
        """Under "clean" and "robust"; empty where there are few classes."""
        both = {"clean": self.outcomes.clean_top5, "robust": self.outcomes.attacked_top5}
        return {name: self.rate(hits) for name, hits in both.items() if self.about["outputs"] >= MANY_CLASSES}

    @cached_property
    def vote(self) -> dict[str, Estimate]:
        """Accuracy of the most frequent answer over all draws, under "clean" and "robust"."""
        outcomes = self.outcomes
        both = {"clean": outcomes.clean, "robust": outcomes.attacked if outcomes.voted is None else outcomes.voted}
        majority = partial(stats.plurality, labels=outcomes.labels)
        return {name: stats.over_draws(majority, votes, self.settings["batch_size"]) for name, votes in both.items()}

    def with_retries(self, retries: int, *, clean: bool = False) -> Estimate:
        """Accuracy when the same image may be submitted `retries` times and one mistake is enough."""
        hits = self.outcomes.hits(self.outcomes.clean if clean else self.outcomes.attacked)
        if not 1 <= retries <= hits.shape[1]:
            raise ValueError(
                f"retries={retries} cannot be estimated from {hits.shape[1]} draws; ask for 1 to that many"
            )
        if retries == 1:
            return self.rate(hits)
        return stats.over_draws(partial(stats.survival, retries=retries), hits, self.settings["batch_size"])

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
        for name in ("without_randomness", "with_known_seed"):
            if (values := self.outcomes.evidence.get(f"right {name.replace('_', ' ')}")) is not None:
                found[name] = stats.proportion(values[~np.isnan(values)].astype(np.float64))
        return found

    def to_json(self) -> dict[str, Any]:
        """What result.json holds, less the per-image names."""

        def plain(value: Any) -> Any:
            if isinstance(value, dict):
                return {str(key): plain(part) for key, part in value.items()}
            return None if value is None else asdict(value)

        figures = ("clean", "robust", "plain_pgd", "success", "top5", "vote", "retries", "cost")
        return {
            "format": files.FORMAT,
            "images": len(self.outcomes.labels),
            "threat": self.settings["threat"],
            **{name: plain(getattr(self, name)) for name in figures},
            "findings": [asdict(finding) for finding in self.findings],
            "trusted": self.trusted,
            "settings": self.settings,
            "diagnosis": self.diagnosis.to_json(),
            "about": {key: value for key, value in self.about.items() if key != "names"},
        }

    def save(self, folder: str | Path) -> None:
        """Write report.html, result.json, per_image.csv and the images. A folder with another run is refused."""
        from squall.reports import audit as report
        from squall.reports import exports

        folder = Path(folder).expanduser()
        files.reserve(folder, self.settings, WRITES)
        write_images(folder / ADVERSARIAL, self.read_adversarial(), len(self.outcomes.labels))
        arrays = {name: torch.from_numpy(values) for name, values in self.outcomes.arrays().items()}
        files.write_tensors(folder / OUTCOMES, arrays | self.extras)
        exports.write_per_image(self, folder / "per_image.csv")
        if self.settings["png"]:
            exports.write_pngs(self, folder / "adversarial")
        report.write_report(self, folder / "report.html")
        # Last, so that a folder with this file is whole.
        files.write_json(folder / SUMMARY, self.to_json() | {"about": self.about})
        self.folder = folder.absolute()

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """The result that `save` wrote."""
        folder = Path(folder).expanduser().absolute()
        summary, tensors = files.read_json(folder / SUMMARY), files.read_tensors(folder / OUTCOMES)
        try:
            return cls(
                summary["settings"],
                summary["about"],
                Diagnosis.from_json(summary["diagnosis"]),
                [Finding(**finding) for finding in summary["findings"]],
                Outcomes.joined([{name: values.numpy() for name, values in tensors.items()}]),
                {name: tensors[name].clone() for name in ("progress", "example_rows", "example_images")},
                partial(read_images, folder / ADVERSARIAL),
                folder=folder,
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"{folder} does not hold a whole audit ({error!r}); run it again elsewhere") from None
