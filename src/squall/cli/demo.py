"""`squall demo`."""

from pathlib import Path

from squall.cli import display
from squall.cli import options as o


def demo(out: o.Out = Path("runs/demo")) -> None:
    """Train a plain, an adversarially trained and a noise-defended model on digits, audit them, and compare."""
    from squall.experiments.demo import run_demo
    from squall.runtime.progress import progress_bar

    with progress_bar("Training and auditing three models") as progress:
        comparison = run_demo(out, progress)
    display.print_comparison(comparison)
    display.print_place("Report", out / "report.html")
