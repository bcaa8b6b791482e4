"""The experiments by name, and what the papers report for them."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from squall.experiments import bart, cni
from squall.experiments.parts import Experiment, Row

EXPERIMENTS = {experiment.name: experiment for experiment in (*bart.EXPERIMENTS, *cni.EXPERIMENTS)}


@cache
def papers() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("published.toml").read_text(encoding="utf-8"))


def published(experiment: Experiment, row: Row) -> dict[str, Any]:
    """The table's `published_` columns. Accuracies become shares, as ours are."""
    reported = papers().get(experiment.name, {})
    unit = 100 if experiment.measures == "accuracy" else 1
    columns: dict[str, Any] = {}
    for name, figure in reported.get(row.published, {}).items():
        value, _, deviation = str(figure).partition("±")
        columns[f"published_{name}"] = float(value) / unit
        if deviation:
            columns[f"published_{name}_deviation"] = float(deviation) / unit
    return columns | ({"published_claim": reported["claim"]} if "claim" in reported else {})
