"""`squall reproduce`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from squall.cli import display
from squall.cli import options as o
from squall.core.errors import InputError

SHOWN = ("model", "attack", "published_attacked", "paper", "audit", "trusted", "published_mean", "mean", "run")


def reproduce(
    name: Annotated[str | None, typer.Argument(help="An experiment. Without one, list them with their cost.")] = None,
    data: o.MaybeData = None,
    out: o.MaybeOut = None,
    scale: Annotated[str, typer.Option(help="smoke (seconds), small (two cores) or paper (as published).")] = "small",
    seed: o.Seed = 0,
    model: Annotated[str | None, typer.Option(help="For BaRT: a MODEL to use in place of training one.")] = None,
    store: Annotated[
        Path | None, typer.Option(help="Where experiments share their work; by default squall-store beside --out.")
    ] = None,
    device: o.Device = None,
) -> None:
    """Run an experiment of the BaRT or CNI paper, under the paper's own attack and under the audit."""
    if name is None:
        list_experiments()
        return
    if data is None or out is None:
        raise InputError(
            f"an experiment needs --data and --out, as in: squall reproduce {name} --data DATA --out runs/a"
        )

    from squall import experiments

    with Console(stderr=True).status("Reading the data") as status:
        lines = experiments.reproduce(
            name, data, out, scale=scale, seed=seed, model=model, store=store, device=device,
            progress=lambda done, count, doing: status.update(f"Row {done + 1} of {count}: {doing}"),
        )  # fmt: skip
    if axis := experiments.EXPERIMENTS[name].axis:
        print_lines(lines, (axis, "targeted", *SHOWN) if any(line["targeted"] for line in lines) else (axis, *SHOWN))
    else:
        print_lines(lines, ("transform", "group", *SHOWN, "training_seed"))
    display.print_place("Table, with intervals", out / "table.csv")
    display.print_place("Plot", out / "plot.png")


def print_lines(lines: list[dict[str, Any]], wanted: tuple[str, ...]) -> None:
    columns = [column for column in wanted if any(column in line for line in lines)]
    table = Table(
        *(column.removeprefix("training_").partition("_")[0].capitalize() for column in columns),
        box=None,
        pad_edge=False,
    )
    for line in lines:
        cells = (line.get(column, "") for column in columns)
        table.add_row(*(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells))
    display.console().print(table)


def list_experiments() -> None:
    from squall.experiments import EXPERIMENTS
    from squall.experiments.cost import estimate
    from squall.experiments.parts import Scale

    table = Table(
        "Experiment", "What it shows", "small:\nM passes", "\nhours", "paper:\nhours", box=None, pad_edge=False
    )
    table.columns[0].no_wrap = True
    choices = {(name, each.about): [each] for name, each in EXPERIMENTS.items()}
    for titles, chosen in (choices | {("All", "Shared work counted once"): list(EXPERIMENTS.values())}).items():
        small, paper = (estimate(chosen, Scale(scale)) for scale in ("small", "paper"))
        table.add_row(*titles, f"{small.passes / 1e6:.2f}", f"{small.hours:.1f}", f"{paper.hours:,.0f}")
    display.console().print(
        table,
        "\nA pass is one image through a network and back. Hours are rough estimates for one CPU core, and include "
        "the training that experiments share. At --scale smoke each takes seconds.",
    )
