"""An epoch of `cni-w-resnet20` beside a plain eager float32 loop, and the cost of rank-5 noise.

    python benchmarks/training.py --data CIFAR10 [--limit N] [--epochs N] [--device cuda]

Both loops train the same network with the same PGD-7, loss, optimiser, schedule and augmentation. Squall's time
includes its validation, state and checkpoint; the plain loop has none of these. An epoch's time is the median over the
epochs, and `whole run` adds reading the data, choosing the plan, any compilation and the page of curves.
"""

import argparse
import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import publish, timed
from torch import Tensor, nn

import squall
from squall.data import open_data
from squall.nets.resnet import ConvNorm
from squall.runtime.processes import ProcessGroup, pick_device
from squall.runtime.seeding import seeded
from squall.training.job import prepare
from squall.training.loader import augment, split
from squall.training.optimizers import learning_rate, make_optimizer
from squall.training.recipe import Recipe, read_recipe
from squall.training.trainer import Trainer


def plain_pgd(model: nn.Module, images: Tensor, labels: Tensor, recipe: Recipe) -> Tensor:
    points = (images + torch.empty_like(images).uniform_(-recipe.eps, recipe.eps)).clamp(0, 1)
    for _ in range(recipe.steps):
        points.requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(points), labels), points)
        points = points.detach() + recipe.stride * gradient.sign()
        points = points.clamp(images - recipe.eps, images + recipe.eps).clamp(0, 1)
    return points


def plain_loop(data: str, recipe: Recipe, limit: int, seed: int, device: torch.device) -> tuple[nn.Module, list, float]:
    """The loop that one would write first. Returns the model, each epoch's seconds, and the last epoch's loss."""
    everything = open_data(data, "train")
    rows = split(len(everything), recipe.validation, limit, seed)[0]
    images, labels = everything.load(rows), everything.labels[rows]
    with seeded(seed, "start"):
        model = prepare(None, everything, recipe).model.to(device)
        for layer in model.modules():
            if isinstance(layer, ConvNorm):
                layer.foldable = lambda: False
        optimizer, steps = make_optimizer(model, recipe), len(rows) // recipe.batch_size

        def fit(epoch: int) -> float:
            losses = []
            for step, batch in enumerate(torch.randperm(len(rows)).split(recipe.batch_size)[:steps]):
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate(recipe, (epoch + (step + 0.5) / steps) / recipe.epochs)
                clean, truth = augment(images[batch].to(device), recipe.shift, recipe.flip), labels[batch].to(device)
                attacked = plain_pgd(model.eval(), clean, truth, recipe)
                model.train()
                loss = (F.cross_entropy(model(clean), truth) + F.cross_entropy(model(attacked), truth)) / 2
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            return statistics.mean(losses)

        losses, seconds = zip(*(timed(lambda epoch=epoch: fit(epoch)) for epoch in range(recipe.epochs)), strict=True)
    return model.eval(), list(seconds), losses[-1]


def squall_loop(
    data: str, recipe: Recipe, limit: int, seed: int, device: torch.device
) -> tuple[nn.Module, list, float]:
    ends, rows = {}, []

    def clock(progress) -> None:
        ends.setdefault(len(progress.history), time.perf_counter())
        rows[:] = progress.history

    with tempfile.TemporaryDirectory() as out:
        model = squall.train(None, data, recipe, out=out, limit=limit, seed=seed, device=device, progress=clock)
        print("plan:", json.loads((Path(out) / "config.json").read_text())["plan"])
    return model.to(device), [end - start for start, end in pairwise(ends.values())], rows[-1]["loss"]


def accuracies(model: nn.Module, images: Tensor, labels: Tensor, recipe: Recipe) -> dict[str, float]:
    right = {"clean": 0, "PGD-7": 0}
    with seeded(0, "judge"):
        for part, truth in zip(images.split(100), labels.split(100), strict=True):
            for name, points in zip(right, (part, plain_pgd(model, part, truth, recipe)), strict=True):
                right[name] += int((model(points).argmax(1) == truth).sum())
    return {name: count / len(images) for name, count in right.items()}


def compare_loops(options: argparse.Namespace, recipe: Recipe, device: torch.device) -> list[dict]:
    test = open_data(options.data, "test").sample(options.test)
    images, labels = test.load(range(len(test))).to(device), test.labels.to(device)
    rows = []
    for name, loop in (("plain eager float32", plain_loop), ("squall", squall_loop)):
        (model, epochs, loss), whole = timed(
            lambda loop=loop: loop(options.data, recipe, options.limit, options.seed, device)
        )
        row = {"loop": name, "images": options.limit, "epochs": recipe.epochs, "epoch s": statistics.median(epochs)}
        rows.append(row | {"speed-up": (rows or [row])[0]["epoch s"] / row["epoch s"], "whole run s": whole})
        rows[-1] |= {"last loss": loss} | accuracies(model, images, labels, recipe)
    return rows


def noise_cost(options: argparse.Namespace, recipe: Recipe, device: torch.device, rounds: int = 7) -> list[dict]:
    """Short epochs with and without noise take turns, so that the machine's drift falls on both alike."""
    data, steps = open_data(options.data, "train"), 2 if device.type == "cpu" else 50
    trainers = {}
    for noise in ("none", "weights"):
        variant = read_recipe(recipe, noise=noise)
        trainers[noise] = Trainer(
            prepare(None, data, variant), variant, ProcessGroup(device), 0, steps * recipe.batch_size
        )
    seconds = {noise: [] for noise in trainers}
    for _ in range(1 + rounds):
        for noise, trainer in trainers.items():
            seconds[noise].append(timed(lambda trainer=trainer: trainer.fit(0, lambda step: None))[1] / steps)
    step = {noise: statistics.median(times[1:]) for noise, times in seconds.items()}  # the first round warms up
    return [
        {"noise": label, "step s": step[noise], "cost": step[noise] / step["none"]}
        for noise, label in (("none", "none"), ("weights", "rank 5 in the weights"))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="CIFAR-10, with its training and test splits")
    parser.add_argument("--limit", type=int, default=2560, help="training images")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--test", type=int, default=1000, help="test images")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--precision", default="auto", choices=("auto", "float32"), help="float32 stands in for a CPU without bfloat16"
    )
    options = parser.parse_args()
    device = pick_device(options.device)
    # A real run is long enough to be compiled on a GPU, so this short one is too.
    compiled = True if device.type == "cuda" else "auto"
    recipe = read_recipe(
        "cni-w-resnet20-short", epochs=options.epochs, select="last", precision=options.precision, compile=compiled
    )
    suffix = ("" if device.type == "cpu" else f"-{device.type}") + ("" if recipe.precision == "auto" else "-float32")
    publish(f"training{suffix}", compare_loops(options, recipe, device))
    publish(f"training-noise{suffix}", noise_cost(options, recipe, device))


if __name__ == "__main__":
    main()
