"""What adaptation without labels wins back of the accuracy that a barrage costs a pretrained model.

    python benchmarks/adaptation.py --data PHOTOS/labels.csv

The photos are split once. Adaptation sees one part, without its labels; the other part is only ever scored, before
and after on the same draws of the barrage.
"""

import argparse

import torch
from harness import publish
from scipy import stats
from torch import Tensor, nn

import squall
from squall.data import open_data
from squall.models import open_model
from squall.runtime.seeding import seeded
from squall.training.loader import split
from squall.training.recipe import parse_overrides


@torch.no_grad()
def chances(nets: list[nn.Module], k: int, images: Tensor, labels: Tensor, draws: int) -> Tensor:
    """How often each net is right on each image behind a barrage of `k`, `(nets, images)`."""
    right, barrage = torch.zeros(len(nets), len(images)), squall.Barrage(k)
    with seeded(0, "score"):
        for rows in torch.arange(len(images)).split(25) * draws:
            shown = barrage(images[rows])
            right[:, rows] += torch.stack([net(shown).argmax(1) == labels[rows] for net in nets])
    return right / draws


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="photos with ImageNet labels")
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--k", type=int, default=5)
    parser.add_argument("--held-out", type=float, default=0.4, help="the share of the photos that is scored")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    plain = open_model(options.model)
    photos = open_data(options.data, resize=plain.resize, classes=plain.classes)
    seen, held = split(len(photos), options.held_out, None, options.seed)
    settings = {"barrage": (0, options.k), "epochs": options.epochs, "validation": 0} | parse_overrides(options.set)
    adapted = squall.train(plain.module, photos.read(seen), "bart-adapt", seed=options.seed, **settings)[1]

    rows = []
    for k, draws in ((0, 1), (options.k, options.draws)):
        before, after = chances([plain.module, adapted], k, photos.load(held), photos.labels[held], draws)
        gain = stats.ttest_rel(after, before).confidence_interval()
        row = {"model": options.model, "k": k, "adapted on": len(seen), "epochs": options.epochs, "held out": len(held)}
        row |= {"draws": draws, "before": before.mean().item(), "after": after.mean().item()}
        rows.append(row | {"gain low": float(gain.low), "gain high": float(gain.high)})
    publish("adaptation", rows)


if __name__ == "__main__":
    main()
