"""Audits of the same images, arranged as models by threats."""

from dataclasses import dataclass
from functools import cached_property

from squall.core.stats import Estimate
from squall.results.figures import Figures


@dataclass(frozen=True)
class Difference:
    """The accuracy of `first` less that of `second`, with intervals that are paired by image."""

    first: str
    second: str
    clean: Estimate
    robust: Estimate

    def reversed(self) -> "Difference":
        clean, robust = (Estimate(-each.value, -each.high, -each.low) for each in (self.clean, self.robust))
        return Difference(self.second, self.first, clean, robust)


@dataclass(frozen=True, repr=False)
class Compared:
    """Named audits.

    Attributes:
        results: In order of robust accuracy, the highest first. A model with several has them under "NAME at THREAT".
        differences: Each pair of results under one threat and goal, once, the higher first.
        models: The model of each result, in the order given. Tables hold the differences from the first model.
    """

    results: dict[str, Figures]
    differences: list[Difference]
    models: dict[str, str]

    @cached_property
    def threats(self) -> list[str]:
        """By norm, and then by radius."""
        found = {(result.threat.norm, float(result.threat.eps)): str(result.threat) for result in self.results.values()}
        norms = list(dict.fromkeys(self.results[name].threat.norm for name in self.models))
        return list(dict.fromkeys(found[key] for key in sorted(found, key=lambda key: (norms.index(key[0]), key[1]))))

    @cached_property
    def grid(self) -> dict[str, dict[str, str]]:
        """For each model, the name of its result under each threat that it met."""
        names = {(model, str(self.results[name].threat)): name for name, model in self.models.items()}
        return {
            model: {threat: names[model, threat] for threat in self.threats if (model, threat) in names}
            for model in self.models.values()
        }

    @property
    def reference(self) -> str:
        return next(iter(self.grid))

    def from_reference(self, name: str) -> Difference | None:
        """This result less the first model's under the same threat, if they are paired."""
        pair = name, self.grid[self.reference].get(str(self.results[name].threat))
        both_ways = (way for each in self.differences for way in (each, each.reversed()))
        return next((each for each in both_ways if (each.first, each.second) == pair), None)
