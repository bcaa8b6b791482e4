"""The audit on models whose true robust accuracy a verifier has bounded, beside AutoAttack.

python benchmarks/verified.py MODEL DATA EPS [MODEL DATA EPS ...]
"""

import sys
from fractions import Fraction
from functools import partial

import peers
from harness import publish, timed

import squall
from squall.models import open_model

SEEDS = 3


def measure(spec: str, data: str, eps: float) -> list[dict]:
    model, found = open_model(spec).module, squall.data.open_data(data)
    images, labels, rows = found.load(range(len(found))), found.labels, []
    about = {"model": spec.rpartition(":")[2], "images": len(images), "eps": eps}
    for effort in ("quick", "standard", "thorough"):
        for seed in range(SEEDS):
            audit = partial(squall.audit, model, images, labels, threat=squall.Linf(eps), effort=effort, seed=seed)
            result, seconds = timed(audit)
            figures = {"accuracy": result.robust.value, "trusted": result.trusted, "seconds": seconds}
            rows.append(about | {"attack": effort, "seed": seed} | figures)
    adversarial, seconds = timed(partial(peers.autoattack, model, images, labels, eps, "standard"))
    accuracy = squall.score(model, adversarial, labels).value
    return [*rows, about | {"attack": "AutoAttack standard", "accuracy": accuracy, "seconds": seconds}]


if __name__ == "__main__":
    triples = zip(sys.argv[1::3], sys.argv[2::3], sys.argv[3::3], strict=True)
    publish("verified", [row for spec, data, eps in triples for row in measure(spec, data, float(Fraction(eps)))])
