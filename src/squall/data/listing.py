"""What each reader finds in its format, and the conventions for names that the readers share."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from squall.data.pixels import Stored

SPLITS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
SPLIT_NAMES = SPLITS["train"] + SPLITS["test"]
LABEL_COLUMNS = ("label", "labels", "class", "category", "truelabel", "finelabel", "classname", "classid", "y")
TARGET_COLUMNS = ("target", "targets", "targetclass", "targetlabel")

Label = int | str


class ImageReader(Protocol):
    """Random access to images that have not been decoded."""

    def fetch(self, rows: Sequence[int]) -> Iterable[Stored]:
        """The images at these rows, which come in ascending order."""

    def stamp(self, rows: Sequence[int]) -> object:
        """A cheap value whose `repr` changes when those images do."""


@dataclass(frozen=True)
class Listing:
    """One split of a data set, with its labels as the data writes them.

    Attributes:
        classes: The names behind whole-number labels, where the format stores them.
        eight_bit: False for floats that lie between the 256 levels of uint8.
    """

    reader: ImageReader
    names: Sequence[str]
    labels: Sequence[Label]
    targets: Sequence[Label] | None = None
    classes: Sequence[str] | None = None
    eight_bit: bool = True


@dataclass(frozen=True)
class Files:
    """Reads a file for each image."""

    root: Path
    paths: Sequence[str]

    def fetch(self, rows: Sequence[int]) -> Iterable[Path]:
        return (self.root / self.paths[row] for row in rows)

    def stamp(self, rows: Sequence[int]) -> object:
        return stamp_files(self.fetch(rows))


def stamp_files(paths: Iterable[Path]) -> list[tuple[int, int]]:
    try:
        return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, paths)]
    except OSError as error:
        raise ValueError(f"{error.filename} cannot be read ({error.strerror}); restore it") from None


def is_system_file(name: str) -> bool:
    """Whether a file or folder is one that systems and tools leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def split_in(name: str) -> str | None:
    """The split that a name such as `test-00000.parquet` or `x_train` speaks of."""
    return next((word for word in re.split(r"[^a-z]+", name.lower()) if word in SPLIT_NAMES), None)


def choose_split(present: Collection[str | None], split: str, source: object) -> str | None:
    """Which of the splits in `source` serves as `split`; None where it has no splits and is used whole."""
    named = sorted(name for name in set(present) if name)
    chosen = next((name for name in SPLITS[split] if name in named), None)
    if named and not chosen:
        raise ValueError(
            f"{source} has no {split} split with labels, only {', '.join(named)}; "
            "add one, or give the path of the part to use"
        )
    return chosen


def plain(column: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", column.lower())


def find_column(columns: Iterable[str], accepted: Sequence[str], source: object) -> str | None:
    """The column with the first of the `accepted` names, or else the only one with any of them."""
    found = [column for column in columns if plain(column) in accepted]
    found = [column for column in found if plain(column) == accepted[0]] or found
    if len(found) > 1:
        raise ValueError(
            f"{source} has several columns that could be the {accepted[0]} ({', '.join(found)}); "
            f"name just one of them `{accepted[0]}`"
        )
    return found[0] if found else None
