"""Each named attack beside the peers' versions of it, at an equal number of steps or queries.

python benchmarks/attacks.py CIFAR10

The subject is adversarially trained and not random, but for PGD with draws.
Each time is the best of as many runs as start within three seconds.
C&W and DDN are judged by the median L2 distance of the mistakes that they find, on images that are right when clean.
"""

import argparse
from functools import partial

import foolbox
import peers
import subjects
import torch
import torchattacks
from harness import publish, timed

import squall
from squall import attacks
from squall.core.threats import lengths
from squall.runtime.seeding import seeded

EPS = 8 / 255


def contests(images: torch.Tensor, labels: torch.Tensor) -> dict:
    """For each attack: its subject, and each tool's version."""
    model, noisy = subjects.robust().to(images.device), subjects.activation().to(images.device)
    boxed = foolbox.PyTorchModel(model, (0, 1), device=images.device)
    art = partial(partial, peers.art, model=model, images=images, labels=labels)

    def ours(attack: attacks.Attack, subject: torch.nn.Module = model, threat: object = squall.Linf(EPS)) -> partial:
        return partial(attack, subject, images, labels, threat)

    def torchs(name: str, subject: torch.nn.Module = model, **settings: object) -> partial:
        return partial(getattr(torchattacks, name)(subject, **settings), images, labels)

    def fools(attack: foolbox.Attack, eps: float | None = EPS) -> object:
        return lambda: attack(boxed, images, labels, epsilons=eps)[1]

    def nearest(attack: attacks.CW | attacks.DDN) -> object:
        return lambda: attack.nearest(model, images, labels)[0]

    pgd = {"eps": EPS, "eps_step": EPS / 4, "max_iter": 40, "num_random_init": 1}
    apgd = {"eps": EPS, "eps_step": 2 * EPS, "max_iter": 100, "nb_random_init": 1, "loss_type": "cross_entropy"}
    return {
        "FGSM": (model, {
            "squall": ours(attacks.FGSM()),
            "torchattacks": torchs("FGSM", eps=EPS),
            "Foolbox": fools(foolbox.attacks.FGSM()),
        }),
        "PGD 40": (model, {
            "squall": ours(attacks.PGD(40)),
            "torchattacks": torchs("PGD", eps=EPS, alpha=EPS / 4, steps=40),
            "Foolbox": fools(foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=40)),
            "ART": art("ProjectedGradientDescent", **pgd),
        }),
        "PGD 40, L2 0.5": (model, {
            "squall": ours(attacks.PGD(40), threat=squall.L2(0.5)),
            "torchattacks": torchs("PGDL2", eps=0.5, alpha=0.125, steps=40),
            "Foolbox": fools(foolbox.attacks.L2PGD(rel_stepsize=0.25, steps=40), 0.5),
        }),
        "PGD 10 x 10 draws": (noisy, {
            "squall": ours(attacks.PGD(10, 10), noisy),
            "torchattacks": torchs("EOTPGD", noisy, eps=EPS, alpha=EPS / 4, steps=10, eot_iter=10),
        }),
        "APGD 100": (model, {
            "squall": ours(attacks.APGD(100)),
            "torchattacks": torchs("APGD", eps=EPS, steps=100),
            "ART": art("AutoProjectedGradientDescent", **apgd),
        }),
        "C&W 5 x 100": (model, {
            "squall": nearest(attacks.CW(100, rounds=5, weight=0.1)),
            "Foolbox": fools(foolbox.attacks.L2CarliniWagnerAttack(5, 100, initial_const=0.1), None),
            "torchattacks": torchs("CW", c=1, steps=500),
        }),
        "DDN 100": (model, {
            "squall": nearest(attacks.DDN(100)),
            "Foolbox": fools(foolbox.attacks.DDNAttack(steps=100), None),
        }),
        "Square 1000": (model, {
            "squall": ours(attacks.Square(1000)),
            "torchattacks": torchs("Square", eps=EPS, n_queries=1000),
            "ART": art("SquareAttack", eps=EPS, max_iter=1000, nb_restarts=1),
        }),
        "Square 1000, L2 0.5": (model, {
            "squall": ours(attacks.Square(1000), threat=squall.L2(0.5)),
            "torchattacks": torchs("Square", norm="L2", eps=0.5, n_queries=1000),
        }),
        "SPSA 10 x 32 pairs": (model, {
            "squall": ours(attacks.SPSA(10, pairs=32)),
            "torchattacks": torchs("SPSA", eps=EPS, nb_iter=10, nb_sample=32),
        }),
        "NAttack 20 x 50": (model, {"squall": ours(attacks.NAttack(20, population=50))}),
    }  # fmt: skip


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--only", default="", help="attacks whose names hold this")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    images, labels = peers.sample(given.data, given.images, given.device)
    rows = []
    for name, (model, tools) in contests(images, labels).items():
        for tool, attack in tools.items() if given.only in name else ():
            times = []
            while len(times) < given.repeats and sum(times) < 3:
                with seeded(0):
                    adversarial, seconds = timed(attack)
                times.append(seconds)
            row = {"attack": name, "tool": tool, "seconds": min(times)}
            if name.startswith(("C&W", "DDN")):
                with torch.no_grad():
                    right, fooled = model(images).argmax(1) == labels, model(adversarial).argmax(1) != labels
                row["median distance"] = float(lengths(adversarial - images).where(fooled, torch.inf)[right].median())
            else:
                row["accuracy"] = squall.score(model, adversarial.detach(), labels, draws=100, seed=1).value
            print(row, flush=True)
            rows.append(row)
    publish("attacks", rows)
