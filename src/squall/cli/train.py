"""`squall train`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from squall.cli import options as o
from squall.core.errors import InputError

if TYPE_CHECKING:
    from torch import nn


def train(
    recipe: Annotated[
        str | None, typer.Argument(help="A built-in name or a TOML file. Without one, list them.")
    ] = None,
    data: o.MaybeData = None,
    out: o.MaybeOut = None,
    net: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The network to train, in place of the recipe's.")
    ] = None,
    weights: o.Weights = None,
    epochs: Annotated[int | None, typer.Option(help="Rescale the schedule to this many epochs.")] = None,
    limit: Annotated[int | None, typer.Option(help="Train on this many images.")] = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. May be repeated.")
    ] = None,
) -> None:
    """Train a classifier with a defence, from a recipe."""
    from squall.training.recipe import parse_overrides, read_recipe

    console = Console(markup=False, highlight=False, quiet=os.environ.get("RANK", "0") != "0")
    if recipe is None:
        list_recipes(console)
        return
    if weights and not net:
        raise InputError("--weights needs the network that they are for; name it with --net")
    is_own = bool(weights) or (net is not None and not run_can_build(net))
    given = {"epochs": epochs, "net": None if is_own else net}
    chosen = read_recipe(
        recipe, **parse_overrides(assignments or ()) | {k: v for k, v in given.items() if v is not None}
    )
    if data is None or out is None:
        raise InputError(f"training needs --data and --out, as in: squall train {recipe} --data DATA --out runs/first")

    from squall.training import loop
    from squall.training.display import display

    model = own_network(net, weights, seed) if net and is_own else None
    history: list[dict[str, Any]] = []
    with display(chosen.epochs, not console.quiet) as show:

        def report(progress: loop.Progress) -> None:
            history[:] = progress.history
            show(progress)

        loop.train(model, data, chosen, out=out, seed=seed, limit=limit, device=device, progress=report)
    if kept := [row["epoch"] for row in history if row["chosen"]]:
        console.print(f"Kept epoch {kept[-1]} in {out}. Curves: {out / 'curves.html'}", soft_wrap=True)


def run_can_build(net: str) -> bool:
    """A run can name a built-in network or a library's. It never names the user's code."""
    from squall.nets.registry import LIBRARIES

    if net.startswith(LIBRARIES) or Path(net).is_dir():
        return True
    return ":" not in net and not net.endswith((".py", ".pt2"))


def own_network(spec: str, weights: str | None, seed: int) -> "nn.Module":
    from squall.models import open_model
    from squall.models.attributes import attach
    from squall.runtime.seeding import seeded

    with seeded(seed, "model"):  # so that a resumed run starts from the same weights
        found = open_model(spec, weights=weights)
    attach(found.module, found.classes, found.resize, None)
    return found.module


def list_recipes(console: Console) -> None:
    from squall.training.recipe import SHORT, names, read_recipe

    table = Table("Recipe", "Epochs", "Short", "What it trains", box=None)
    table.columns[0].no_wrap = True
    for name in names():
        recipe = read_recipe(name)
        table.add_row(name, str(recipe.epochs), str(read_recipe(name + SHORT).epochs), recipe.about)
    console.print(table)
    console.print(f"\nAdd {SHORT} to a name for its short schedule. Change a setting with --set KEY=VALUE.")
