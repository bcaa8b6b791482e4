"""What a training run shows as it goes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tqdm import tqdm

from squall.runtime.progress import progress_bar


class Progress(NamedTuple):
    """`step` of the whole run's `steps` are done. `history` has a row of metrics for each finished epoch."""

    step: int
    steps: int
    history: list[dict[str, Any]]


@contextmanager
def display(epochs: int, shown: bool) -> Iterator[Callable[[Progress], None]]:
    """A bar, and a line for each finished epoch, those of an earlier start too."""
    printed = 0
    with progress_bar("Training", shown) as move:

        def show(progress: Progress) -> None:
            nonlocal printed
            for row in progress.history[printed:] if shown else ():
                accuracies = "".join(f"  {name} {row[name]:.1%}" for name in ("clean", "attacked") if name in row)
                tqdm.write(f"Epoch {row['epoch']}/{epochs}  loss {row['loss']:.3f}{accuracies}")
            printed = len(progress.history)
            move(progress.step, progress.steps)

        yield show
