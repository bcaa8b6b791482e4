"""Each objective beside clean training, under attack, after a short run on scikit-learn's digits.

    python benchmarks/training_objectives.py

A model with a defence stands beside clean training with the same defence. The attack is the audit's own.
"""

import argparse

from harness import publish

import squall

COMMON = {
    "net": "resnet8",
    "width": 8,
    "steps": 5,
    "batch_size": 64,
    "schedule": "triangle",
    "shift": 0,
    "flip": False,
    "validation": 0,
    "device": "cpu",
}
DEFENCES = {"none": {}, "CNI-W": {"noise": "weights"}, "barrage, k = 1": {"barrage": 1}}
RUNS = [
    *(("none", name, {}) for name in ("clean", "pgd", "half", "trades", "mart", "iaat", "fast")),
    ("none", "mma", {"max_eps": 0.25}),
    ("none", "l2l", {"steps": 2, "attacker_width": 8}),
    *(("CNI-W", name, {}) for name in ("clean", "half")),
    ("barrage, k = 1", "clean", {}),
    ("barrage, k = 1", "advrt", {"draws": 2}),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--eps", type=float, default=0.15)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    training, (images, labels) = squall.data.digits("train"), squall.data.digits("test")
    threat, rows = squall.Linf(options.eps), []
    for defence, objective, own in RUNS:
        settings = COMMON | DEFENCES[defence] | own | vars(options)
        model = squall.train(None, training, objective=objective, **settings)
        result = squall.audit(model, images, labels, threat=threat, effort="quick", seed=options.seed)
        row = {"defence": defence, "objective": objective, "epochs": options.epochs, "eps": options.eps}
        row |= {"clean": result.clean.value, "attacked": result.robust.value}
        rows.append(row | {"low": result.robust.low, "high": result.robust.high, "trusted": result.trusted})
    publish("training-objectives", rows)


if __name__ == "__main__":
    main()
