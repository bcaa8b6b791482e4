"""`squall train`."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from squall.cli import options as o
from squall.core.errors import InputError

if TYPE_CHECKING:
    from squall.training import loop


def train(
    recipe: Annotated[
        str | None, typer.Argument(help="A built-in name or a TOML file. Without one, list them.")
    ] = None,
    data: o.MaybeData = None,
    out: o.MaybeOut = None,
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
    chosen = read_recipe(recipe, **parse_overrides(assignments or ()) | ({} if epochs is None else {"epochs": epochs}))
    if data is None or out is None:
        raise InputError(f"training needs --data and --out, as in: squall train {recipe} --data DATA --out runs/first")

    from squall.training import loop

    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, speed_estimate_period=600) as bar:
        display = Display(bar, chosen.epochs)
        loop.train(None, data, chosen, out=out, seed=seed, limit=limit, device=device, progress=display)
    if kept := [row["epoch"] for row in display.rows if row["chosen"]]:
        console.print(f"Kept epoch {kept[-1]} in {out}. Curves: {out / 'curves.html'}", soft_wrap=True)


class Display:
    """Moves the bar, and prints a line for each finished epoch, those of an earlier start too."""

    def __init__(self, bar: Progress, epochs: int) -> None:
        self.bar, self.epochs = bar, epochs
        self.task = bar.add_task("Reading the data", total=None)
        self.rows: list[dict[str, Any]] = []

    def __call__(self, progress: "loop.Progress") -> None:
        if not self.bar.tasks[0].total:  # steps that were done before must not count toward the speed
            self.bar.reset(self.task, total=progress.steps, completed=progress.step)
        for row in progress.history[len(self.rows) :]:
            self.rows.append(row)
            accuracies = "".join(f"  {name} {row[name]:.1%}" for name in ("clean", "attacked") if name in row)
            self.bar.console.print(f"Epoch {row['epoch']}/{self.epochs}  loss {row['loss']:.3f}{accuracies}")
        self.bar.update(self.task, completed=progress.step, description="Training")


def list_recipes(console: Console) -> None:
    from squall.training.recipe import SHORT, names, read_recipe

    table = Table("Recipe", "Epochs", "Short", "What it trains", box=None)
    table.columns[0].no_wrap = True
    for name in names():
        recipe = read_recipe(name)
        table.add_row(name, str(recipe.epochs), str(read_recipe(name + SHORT).epochs), recipe.about)
    console.print(table)
    console.print(f"\nAdd {SHORT} to a name for its short schedule. Change a setting with --set KEY=VALUE.")
