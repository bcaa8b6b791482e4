"""What each reader finds in its format, and the conventions for names that the readers share."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from squall.core.errors import InputError
from squall.data.pixels import Stored

# HEIC and JPEG XL are listed so that, without a Pillow plugin, they are refused by name and not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga", ".avif", ".heic", ".heif", ".jxl"),
)
SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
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
        outputs: True where the labels are known to count a model's outputs, as those that an audit saves do.
    """

    reader: ImageReader
    names: Sequence[str]
    labels: Sequence[Label]
    targets: Sequence[Label] | None = None
    classes: Sequence[str] | None = None
    eight_bit: bool = True
    outputs: bool = False

    def take(self, rows: Sequence[int]) -> "Listing":
        """Just these rows, which come in ascending order."""
        if len(rows) == len(self.names):
            return self
        return replace(
            self,
            reader=SomeRows(self.reader, rows),
            names=[self.names[row] for row in rows],
            labels=[self.labels[row] for row in rows],
            targets=[self.targets[row] for row in rows] if self.targets else None,
        )


@dataclass(frozen=True)
class SomeRows:
    """Reads a part of what another reader holds."""

    reader: ImageReader
    rows: Sequence[int]

    def fetch(self, rows: Sequence[int]) -> Iterable[Stored]:
        return self.reader.fetch([self.rows[row] for row in rows])

    def stamp(self, rows: Sequence[int]) -> object:
        return self.reader.stamp([self.rows[row] for row in rows])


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
        raise InputError(f"{error.filename} cannot be read ({error.strerror}); restore it") from None


def is_system_file(name: str) -> bool:
    """Whether a file or folder is one that systems and tools leave behind."""
    return name.startswith(".") or name in SYSTEM_FOLDERS


def encodable(name: str) -> str:
    """A name that can be saved as UTF-8. Python holds the stray bytes of a file's name as characters that cannot."""
    return name.encode(errors="backslashreplace").decode()


def plain(column: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", column.lower())


def find_column(columns: Iterable[str], accepted: Sequence[str], source: object) -> str | None:
    """The column with the first of the `accepted` names, or else the only one with any of them."""
    found = [column for column in columns if plain(column) in accepted]
    found = [column for column in found if plain(column) == accepted[0]] or found
    if len(found) > 1:
        raise InputError(
            f"{source} has several columns that could be the {accepted[0]} ({', '.join(found)}); "
            f"name just one of them `{accepted[0]}`"
        )
    return found[0] if found else None
