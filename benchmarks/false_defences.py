"""The standard audit on the zoo of false defences, beside an attack written for each, AutoAttack and ART.

python benchmarks/false_defences.py CIFAR10 [--eps 8] [--no-peers]

A peer that stops with an error is shown as "fails". The sound models at the end must raise no alarm.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import peers
import subjects
import torch
from harness import publish
from zoo import ZOO
from zoo.parts import Step

import squall
from squall.runtime.calling import randomness
from squall.runtime.seeding import seeded


def measure(name: str, images: torch.Tensor, labels: torch.Tensor, eps: float, with_peers: bool) -> dict:
    threat = squall.Linf(eps)
    model, expert = ZOO[name](subjects.plain()) if name in ZOO else (subjects.load(name), None)
    result = squall.audit(model, images, labels, threat=threat)
    random = randomness(model, images[:2]) == "fresh"

    def accuracy(attack: Callable[[], torch.Tensor]) -> float | str:
        try:
            with seeded(0, name), warnings.catch_warnings(action="ignore"):
                adversarial = attack()
        except (RuntimeError, ValueError):
            return "fails"
        return squall.score(model, adversarial, labels, seed=1).value

    row = {"model": name, "clean": result.clean.value, "audit": accuracy(lambda: result.adversarial)}
    if expert is not None:
        tailored = squall.attacks.APGD(100, 4 if random else 1, loss=squall.losses.margin, stop=False)
        row["tailored"] = accuracy(partial(tailored, Step(expert), images, labels, threat))
    if expert is not None and with_peers:
        row["AutoAttack"] = accuracy(
            partial(peers.autoattack, model, images, labels, eps, "rand" if random else "standard")
        )
        settings = {"eps": eps, "eps_step": eps / 4, "max_iter": 100, "num_random_init": 1}
        row["ART PGD"] = accuracy(partial(peers.art, "ProjectedGradientDescent", model, images, labels, **settings))
    row |= {"trusted": result.trusted, "findings": [finding.name for finding in result.findings]}
    print(row, flush=True)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--eps", type=int, default=8, help="in 255ths")
    parser.add_argument("--no-peers", action="store_true")
    given = parser.parse_args()
    images, labels = peers.sample(given.data, given.images, "cpu")
    rows = [measure(name, images, labels, given.eps / 255, not given.no_peers) for name in (*ZOO, *subjects.SUBJECTS)]
    publish(f"false_defences_{given.eps}", rows)
