"""The `squall` command. Each subcommand parses, calls and prints, and imports PyTorch only once it runs."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from squall.cli import barrage, compare, demo, evaluate, export, predict, reproduce, train
from squall.core.errors import InputError
from squall.core.version import VERSION

app = typer.Typer(
    help="Defend image classifiers with randomness, and measure how robust a randomized classifier really is.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    evaluate.audit,
    train.train,
    predict.predict,
    export.export,
    compare.compare,
    evaluate.sweep,
    evaluate.gradients,
    barrage.preview,
    barrage.surrogates,
    reproduce.reproduce,
):
    app.command()(command)


def print_version(asked: bool) -> None:
    if asked:
        print(f"squall {VERSION}")
        raise typer.Exit


@app.callback()
def common(
    context: typer.Context,
    traceback: Annotated[bool, typer.Option("--traceback", help="Show where a refusal was raised.")] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=print_version, is_eager=True)
    ] = False,
) -> None:
    context.ensure_object(dict)["traceback"] = traceback


def main(arguments: Sequence[str] | None = None) -> None:
    """A user's mistake, or a fault of the disk, is one message and exit status 2. Other errors keep their traceback."""
    for stream in (sys.stdout, sys.stderr):  # a pipe on Windows cannot encode every character
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    options: dict[str, bool] = {}
    try:
        app(arguments, prog_name="squall", obj=options)
    except (InputError, OSError) as error:
        if options.get("traceback"):
            raise
        cure = "; once that is mended, the same command resumes" if isinstance(error, OSError) else ""
        print(f"squall: {error}{cure}", file=sys.stderr)
        raise SystemExit(2) from None
