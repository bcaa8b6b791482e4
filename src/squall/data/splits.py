"""Telling splits by their names, in one way for folders, files, arrays and the cells of a column."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

from squall.core.errors import InputError
from squall.data.listing import Label, plain

SPLITS = ("train", "test")
# The ways to write each kind of split. The kinds after the first can serve as the test split, in this order.
KINDS = (
    ("train", "training", "trainval"),
    ("test", "testing"),
    ("val", "valid", "validation"),
    ("holdout", "heldout"),
    ("eval", "evaluation"),
    ("dev",),
)
UNUSED_SPLITS = ("extra", "unlabeled", "unlabelled", "unsupervised", "pred", "predict", "calibration")
FILLERS = ("set", "data", "dataset", "split", "images", "image", "imgs", "img")
OTHER_SPLIT_COLUMNS = ("splits", "set", "subset", "dataset", "datasplit", "partition", "usage", "phase", "fold")
_KIND_OF = {word + filler: kind for kind, ways in enumerate(KINDS) for word in ways for filler in ("", *FILLERS)}
_FLAG_COLUMN = re.compile(r"is(train|training|test|val|valid|validation)(image|img|set)?")


@dataclass(frozen=True, order=True)
class Split:
    """What a name says: `seg_test_set` is of the kind "test", by its place in `KINDS`, with the further word "seg"."""

    kind: int
    further: tuple[str, ...]

    @property
    def role(self) -> str:
        return "test" if self.kind else "train"


def words(name: str) -> list[str]:
    """The words and numbers in a name such as `Train Images`, `val2017` or `testX`, in lower case."""
    found = " ".join(re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()
    return re.sub(r"\b(hold|held) out\b", r"\1out", found).split()


@lru_cache(maxsize=1024)  # A column repeats a few names for every row.
def split_in(name: str) -> Split | None:
    """The split that a name speaks of. One that speaks of training too, as `train_val` does, is never a test split."""
    found = [word for word in words(name) if word not in FILLERS]
    if not (known := [word for word in found if word in _KIND_OF]):
        return None
    first = min(known, key=_KIND_OF.__getitem__)
    found.remove(first)
    return Split(_KIND_OF[first], tuple(found))


def is_plain_split(name: str) -> bool:
    """Whether a name says a split and nothing else, as `test_set` does and `test_tube` does not."""
    return (split := split_in(name)) is not None and not split.further


def is_unused_split(name: str) -> bool:
    return any(word in UNUSED_SPLITS for word in words(name))


def are_splits(names: Iterable[str]) -> bool:
    """Whether two of the names differ only in their kind of split, as `seg_train` and `seg_test` do."""
    splits = {split for name in set(names) if (split := split_in(name))}
    return len({split.further for split in splits}) < len(splits)


def choose_split(
    names: Collection[str], split: str, source: object, labelled: Callable[[str], bool] = lambda name: True
) -> str:
    """Which of the parts of `source` serves as `split`. `labelled` is asked about no more of them than it must be.

    The name with the fewest further words wins, so `test_ood` serves only where there is no plain test or val.
    """
    ranked = sorted(
        ((len(found.further), found.kind), name)
        for name in set(names)
        if (found := split_in(name)) and found.role == split
    )
    for _, equals in groupby(ranked, lambda pair: pair[0]):
        usable = [name for _, name in equals if labelled(name)]
        if len(usable) > 1:
            raise InputError(
                f"{source} has several splits that could be the {split} split ({', '.join(usable)}); "
                f"call just the one to use `{split}`, or give its path"
            )
        if usable:
            return usable[0]
    raise InputError(
        f"{source} has no {split} split with labels among {', '.join(sorted(set(names)))}; "
        "add one, or give the path of the part to use"
    )


def split_columns(columns: Iterable[str]) -> list[str]:
    """The columns that may tell each row's split."""
    accepted = ("split", *OTHER_SPLIT_COLUMNS)
    return [column for column in columns if plain(column) in accepted or _FLAG_COLUMN.fullmatch(plain(column))]


def split_cells(columns: Mapping[str, Sequence[object]], source: object) -> list[str] | None:
    """Each row's split, from the one of the `split_columns` that tells it; None if none does."""
    texts = {name: ["" if cell is None else str(cell).strip() for cell in cells] for name, cells in columns.items()}
    telling = [name for name in texts if plain(name) == "split"] or [
        name for name, cells in texts.items() if are_splits(cells) or any(map(is_plain_split, set(cells)))
    ]
    flags = [name for name, cells in texts.items() if _FLAG_COLUMN.fullmatch(plain(name)) and len(set(cells)) > 1]
    if len(telling) > 1 or (flags and not telling):
        raise InputError(
            f"{source} may mark its splits in {' or '.join(f'`{name}`' for name in telling or flags)}; "
            "write train or test in one column called `split`, or remove what marks no split"
        )
    return texts[telling[0]] if telling else None


def rows_of_split(
    cells: Sequence[str], labels: Sequence[Label | None], split: str, source: object, place: Callable[[int], str]
) -> list[int]:
    """The rows that serve as `split`, where `cells` has each row's split. `place` describes a row for an error."""
    if len(set(cells)) <= 1 and not any(map(split_in, cells[:1])):
        return list(range(len(cells)))
    spellings: dict[str, str] = {}
    parts: dict[str, list[int]] = {}
    for row, cell in enumerate(cells):
        if not split_in(cell) and not is_unused_split(cell):
            raise InputError(
                f"{source}, {place(row)}, has {cell!r} in the `split` column; write train, val or test, or remove it"
            )
        parts.setdefault(spellings.setdefault(plain(cell), cell), []).append(row)
    return parts[choose_split(parts, split, source, lambda name: has_labels(labels[row] for row in parts[name]))]


def has_labels(labels: Iterable[Label | None]) -> bool:
    """False where a split's labels are withheld, as those of competitions are."""
    return any(label not in (-1, "-1", "", None) for label in labels)
