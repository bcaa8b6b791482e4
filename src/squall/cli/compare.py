"""`squall compare`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from squall.cli import display


def compare(
    audits: Annotated[
        list[str], typer.Argument(help="Folders of audits or sweeps of the same images, each as FOLDER or NAME=FOLDER.")
    ],
    out: Annotated[Path, typer.Option(help="The folder to write.")],
) -> None:
    """Write the table of models by radii, with paired differences, as CSV, Markdown and LaTeX, and its plots."""
    import squall
    from squall.evaluation.analyses.sweeps import Sweep, audits_of_sweep

    models: dict[str, list[Any]] = {}
    for name, folder in named(audits):
        models.setdefault(name, []).append(
            Sweep.load(folder) if audits_of_sweep(folder) else squall.Result.load(folder)
        )
    comparison = squall.compare(models)
    comparison.save(out)
    display.print_comparison(comparison)
    display.print_place("Report", out / "report.html")


def named(words: list[str]) -> list[tuple[str, Path]]:
    """A folder without a name goes by its own, or by as much of its path as tells it from the others."""
    pairs = list(map(split_name, words))
    unnamed = [folder for name, folder in pairs if not name]
    short = len({folder.name for folder in unnamed}) == len(set(unnamed))
    return [
        (name or (folder.name if short else folder.relative_to(os.path.commonpath(unnamed)).as_posix()), folder)
        for name, folder in pairs
    ]


def split_name(word: str) -> tuple[str, Path]:
    """A name and a path may each hold `=`, so the path is the longest end of the word that is a folder."""
    cuts = [0, *(place + 1 for place, character in enumerate(word) if character == "=")]
    cut = next((cut for cut in cuts if os.path.isdir(os.path.expanduser(word[cut:]))), cuts[-1])  # noqa: PTH111, PTH112
    return word[: max(cut - 1, 0)], Path(word[cut:]).expanduser().resolve()
