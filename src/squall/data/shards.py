"""Sorting a folder's Parquet files into splits, and the shards of each."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from squall.core.errors import InputError
from squall.data.listing import is_system_file
from squall.data.splits import split_in
from squall.data.walking import entries, subfolders

_SHARD_OF = re.compile(r"(?P<number>\d+)-of-(?P<count>\d+)")
_HASH = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}"
# What sets one shard apart from the next. A number such as 2017 is part of the split's name.
_SHARD = re.compile(rf"{_HASH}|\d+-of-\d+|(?<![^\W_])(part|shard|chunk|batch)?[-_]?(0\d*|\d{{1,3}})(?![^\W_])")


def parquet_files(folder: Path) -> list[Path]:
    """The Parquet files nearest to the top of `folder`. A hub repository keeps them up to two folders down."""
    for depth in range(3):
        found = folder.glob("*/" * depth + "*.[pP][aA][rR][qQ][uU][eE][tT]")
        if files := [file for file in found if not any(map(is_system_file, file.relative_to(folder).parts))]:
            return sorted(files)
    return []


def split_of_file(path: PurePath) -> str | None:
    """The name of the split that a file is a shard of: from its own name, or else from a folder in its path.

    Where both speak of one kind of split, as in `test_ood/test-0.parquet`, it is the name that says more.
    """
    names = (_SHARD.sub("", path.stem).strip("-_. "), *reversed(path.parent.parts))
    splits = {name: split for name in names if (split := split_in(name))}
    alike = [name for name, split in splits.items() if split.kind == next(iter(splits.values())).kind]
    return max(alike, key=lambda name: len(splits[name].further), default=None)


def files_by_split(folder: Path) -> dict[str, list[Path]]:
    """The Parquet files of each split. Those of no split are under ""."""
    files = parquet_files(folder)
    for above in {folder / parent for file in files for parent in file.relative_to(folder).parents[1:]}:
        for inner in subfolders(above):
            entries(inner)  # A search by pattern passes over a folder that it cannot read, and this does not.
    parts: dict[str, list[Path]] = {}
    for file in files:
        parts.setdefault(split_of_file(file.relative_to(folder)) or "", []).append(file)
    series = {re.sub(rf"{_HASH}|[\W\d_]", "", file.stem): file.name for file in files}
    if list(parts) == [""] and len(series) > 1:
        raise InputError(
            f"the files in {folder} could be splits or shards ({', '.join(list(series.values())[:4])}); "
            "give one of them, or name them train-0, train-1, test-0 and so on"
        )
    return parts


def check_shards(files: Sequence[Path]) -> None:
    """Refuse files that are not all of one split."""
    if len({file.parent for file in files}) > 1:
        raise InputError(f"there are several data sets, in {files[0].parent} and {files[-1].parent}; give one of them")
    marks = [mark for file in files if (mark := _SHARD_OF.search(file.name))]
    if marks and (found := len({mark["number"] for mark in marks})) < int(count := marks[0]["count"]):
        raise InputError(
            f"{files[0].parent} has {found} of the {int(count)} shards that {marks[0].string} is one of; "
            f"add the rest or, to use just these, take -of-{count} out of their names"
        )
