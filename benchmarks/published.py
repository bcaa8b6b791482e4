"""Published models under the papers' PGD-7 and under the audit, each paired by image with the first.

python benchmarks/published.py CIFAR10 BASELINE MODEL [MODEL ...]
"""

import argparse
from pathlib import Path
from typing import Any

from harness import publish
from torch import nn

import squall
from squall.attacks import PGD
from squall.data import ImageSet, open_data
from squall.evaluation.analyses.comparison import gap
from squall.experiments.tables import RETRIES
from squall.models import open_model

EPS, IMAGES = 8 / 255, 2000
ATTACKS = {"pgd": {"attack": PGD(7, step_size=EPS / 4), "check": False, "repair": False}, "audit": {}}


def attacked(model: nn.Module, images: ImageSet, folder: Path) -> dict[str, squall.Result]:
    return {
        name: squall.audit(model, images, threat=squall.Linf(EPS), out=folder / name, **options)
        for name, options in ATTACKS.items()
    }


def figures(own: dict[str, squall.Result], first: dict[str, squall.Result]) -> dict[str, Any]:
    """A model's accuracies, and their gains over those of the `first`."""
    audit = own["audit"]
    row = {"images": audit.settings["images"], "trusted": audit.trusted} | audit.clean.columns("clean")
    row |= gap(audit, first["audit"], "clean").columns("clean_gain")
    for name, result in own.items():
        row |= result.robust.columns(name) | gap(result, first[name], "attacked").columns(f"{name}_gain")
    return row | audit.with_retries(RETRIES).columns("retries")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar")
    parser.add_argument("models", nargs="+")
    given = parser.parse_args()
    images, names = open_data(given.cifar, "test").sample(IMAGES), [spec.rpartition(":")[2] for spec in given.models]
    found = [
        attacked(open_model(spec).module, images, Path("runs", "published", Path(name).name))
        for spec, name in zip(given.models, names, strict=True)
    ]
    publish("published", [{"model": name} | figures(own, found[0]) for name, own in zip(names, found, strict=True)])
