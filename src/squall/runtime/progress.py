"""How far a job has come. Bars show in a terminal or a notebook, on standard error, and leave nothing behind."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} to go"
# A job that will take more seconds than this says so at its start.
LONG = 300


def announce(job: str, seconds: float) -> None:
    if seconds > LONG:
        words = f"{seconds / 3600:.1f} hours" if seconds > 2 * 3600 else f"{seconds / 60:.0f} minutes"
        logging.getLogger("squall").warning("%s will take roughly %s.", job, words)


def is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress_bar(title: str, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the work that is done, and the work in all."""
    with tqdm(
        desc=title, total=1, leave=False, bar_format=FORMAT, smoothing=0, disable=not (shown and is_watched())
    ) as bar:
        first = True

        def update(done: int, total: int) -> None:
            nonlocal first
            if first and not bar.disable:  # what an earlier start had done must not count toward the speed
                bar.initial = bar.last_print_n = bar.n = done
            bar.total, first = total, False
            bar.update(done - bar.n)

        yield update
