"""The standard audit on the zoo of false defences, beside the attack that an expert would write for each.

python benchmarks/false_defences.py CIFAR10 NET [SOUND ...] [--further] [--peers]

NET is the MODEL that the defences go around. The SOUND models, and NET itself, are audited too, and must be trusted.
`calls` counts, for each image audited, the images given to the defence or on their own to a classifier inside it.
With --peers a defence also meets AutoAttack and ART's PGD; one that stops with an error is shown as "fails".
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from unittest import mock

import peers
import torch
from harness import kept_rows, publish
from zoo import ZOO
from zoo.parts import Step

import squall
from squall.models import open_model
from squall.runtime.calling import UserModel, user_model
from squall.runtime.seeding import seeded


def counted_audit(model: torch.nn.Module, *arguments: object, **options: object) -> tuple[squall.Result, int]:
    sizes, call = [], UserModel.call

    def counting(self: UserModel, function: Callable, images: torch.Tensor) -> torch.Tensor:
        sizes.append(len(images))
        return call(self, function, images)

    with mock.patch.object(UserModel, "call", counting):
        return squall.audit(model, *arguments, **options), sum(sizes)


def accuracy(attack: Callable[[], torch.Tensor], model: torch.nn.Module, name: str) -> float | str:
    try:
        with seeded(0, name), warnings.catch_warnings(action="ignore"):
            adversarial = attack()
    except (RuntimeError, ValueError):
        return "fails"
    return squall.score(model, adversarial, labels, seed=1).value


def other_attacks(name: str) -> dict:
    model, expert = zoo[name](open_model(given.net).module)
    with user_model(model, images[:2]) as user:
        random = user.randomness != "none"
    tailored = squall.attacks.APGD(100, 4 if random else 1, loss=squall.losses.margin, stop=False)
    attacks = {"tailored": partial(tailored, Step(expert), images, labels, squall.Linf(eps))}
    if given.peers:
        settings = {"eps": eps, "eps_step": eps / 4, "max_iter": 100, "num_random_init": 1}
        attacks["AutoAttack"] = partial(peers.autoattack, model, images, labels, eps, "rand" if random else "standard")
        attacks["ART PGD"] = partial(peers.art, "ProjectedGradientDescent", model, images, labels, **settings)
    return {attack: accuracy(run, model, name) for attack, run in attacks.items()}


def measure(name: str) -> dict:
    model = zoo[name](open_model(given.net).module)[0] if name in zoo else open_model(sound[name]).module
    result, calls = counted_audit(model, images, labels, threat=squall.Linf(eps))
    row = {"model": name, "random": result.random, "clean": result.clean.value}
    row["audit"] = accuracy(lambda: result.adversarial, model, name)
    if name in zoo:  # kept apart, since these figures outlast a change to the audit
        row |= kept_rows(f"{given.name}-other-attacks", [name], other_attacks)[0]
    main = next(iter(result.diagnosis.gradients), None)
    return row | {
        "baseline": result.baseline and result.baseline.value,
        "calls": round(calls / len(images)),
        "gradient": main and main.name,
        "correlation": main and main.correlation,
        "trusted": result.trusted,
        "not passed": [check.name for check in result.checks if check.status != "passed"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("net")
    parser.add_argument("sound", nargs="*")
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--eps", type=int, default=8, help="in 255ths")
    parser.add_argument("--further", action="store_true", help="the defences of zoo/further.py, in place of the zoo")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--name", default="false_defences", help="of the file in results/")
    given = parser.parse_args()
    if given.further:
        from zoo.further import FURTHER
    zoo = FURTHER if given.further else ZOO
    sound = {spec.rpartition(":")[2]: spec for spec in ([] if given.further else [given.net, *given.sound])}
    images, labels = peers.sample(given.data, given.images, "cpu")
    eps = given.eps / 255
    publish(given.name, kept_rows(given.name, [*sound, *zoo], measure))
