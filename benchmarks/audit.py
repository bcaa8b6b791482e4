"""The audit beside AutoAttack and PGD with many draws, in time and in strength.

python benchmarks/audit.py DATA [MODEL ...] [--thorough]

Every attack's images are scored on the same 100 fresh draws. The audit's time includes its own scoring and checks.
A model that is not random meets AutoAttack `standard`. With --thorough the subjects also meet that effort and the AggMo
attack at 1,000 steps of 10 draws.
"""

import argparse
from fractions import Fraction
from functools import partial
from pathlib import Path
from unittest.mock import patch

import peers
import torch
from harness import publish, timed

import squall
from squall.models import open_model
from squall.runtime.fast import has_fast_bfloat16
from squall.runtime.randomness import randomness
from squall.runtime.seeding import seeded

OURS = [f"{Path(__file__).with_name('subjects.py')}:{name}" for name in ("jitter", "activation", "barrage")]


def measure(spec: str, model: torch.nn.Module, given: argparse.Namespace) -> list[dict]:
    eps, thorough = given.eps, given.thorough
    images, labels = peers.sample(given.data, given.images, given.device, model)
    threat, verdict = squall.Linf(eps), {}

    def audit(effort: str) -> torch.Tensor:
        result = squall.audit(model, images, labels, threat=threat, effort=effort)
        verdict.update(trusted=result.trusted, findings=[finding.name for finding in result.findings])
        return result.adversarial

    without_bfloat16 = patch("squall.runtime.planner.has_fast_bfloat16", lambda device: False)
    attacks = {"squall standard": partial(audit, "standard")}
    if has_fast_bfloat16(images.device) and not thorough:
        attacks["squall standard, float32"] = without_bfloat16(lambda: audit("standard"))
    attacks |= {"squall thorough": partial(audit, "thorough")} if thorough else {}
    if randomness(model, images[:2]) == "fresh":
        attacks["AutoAttack rand"] = partial(peers.autoattack, model, images, labels, eps, "rand")
        attacks |= {} if given.no_eot else {"EOTPGD 50 x 20": partial(peers.eot_pgd, model, images, labels, eps)}
        attacks |= (
            {"AggMo 1000 x 10": partial(squall.attacks.AggMo(), model, images, labels, threat)} if thorough else {}
        )
    else:
        attacks["AutoAttack standard"] = partial(peers.autoattack, model, images, labels, eps, "standard")
    attacks["none"] = lambda: images

    rows = []
    for name, attack in attacks.items():
        verdict.clear()
        with seeded(0, name):
            adversarial, seconds = timed(attack)
        accuracy = squall.score(model, adversarial, labels, draws=100, seed=1).value
        subject = Path(spec).name.removeprefix("subjects.py:").removesuffix(".py:load")
        row = {"subject": subject, "images": len(images), "attack": name, "seconds": seconds, "accuracy": accuracy}
        rows.append(row | verdict)
        print(rows[-1], flush=True)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("models", nargs="*", default=OURS)
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--eps", type=lambda text: float(Fraction(text)), default=8 / 255)
    parser.add_argument("--thorough", action="store_true")
    parser.add_argument("--no-eot", action="store_true", help="leave out EOTPGD, which takes as long as AutoAttack")
    parser.add_argument("--untimed", action="store_true", help="keep no times, for a machine that is busy")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--name", default="audit", help="of the file in results/")
    given = parser.parse_args()
    models = {spec: open_model(spec, device=given.device).module for spec in given.models}  # so that none fails late
    rows = [row for spec, model in models.items() for row in measure(spec, model, given)]
    publish(given.name, [{k: v for k, v in row.items() if k != "seconds" or not given.untimed} for row in rows])
