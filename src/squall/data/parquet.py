"""Reading Parquet files in the Hugging Face layout, without holding them in memory."""

import json
import mmap
import tempfile
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from squall.core.errors import InputError
from squall.data.archives import ZIPPED, unzipped
from squall.data.listing import LABEL_COLUMNS, TARGET_COLUMNS, ImageReader, Listing, find_column, stamp_files
from squall.data.pixels import Stored
from squall.data.shards import check_shards, files_by_split
from squall.data.splits import choose_split, has_labels, rows_of_split, split_cells, split_columns, split_in

CACHE_BYTES = 128 << 20
LARGE_GROUP_BYTES = 64 << 20

Part = tuple[Listing, list[str] | None]
"""The rows that a data set keeps under one name, and the split that a column gives each."""


@dataclass(frozen=True)
class Columns:
    """Which column of an Arrow table holds what, and the class names in its `huggingface` metadata.

    `splits` has the columns that may tell a row's split, each with the names behind its numbers if it has any.
    """

    image: str
    label: str
    target: str | None
    classes: list[str] | None
    splits: dict[str, list[str] | None]

    @classmethod
    def of(cls, schema: pa.Schema, source: object) -> "Columns":
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        named = {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
        images = [field.name for field in schema if _holds_images(field.type)]
        image = images[0] if len(images) == 1 else find_column(images, ("image", "img"), source)
        label = find_column(schema.names, LABEL_COLUMNS, source) or (next(iter(named)) if len(named) == 1 else None)
        if not image or not label:
            raise InputError(
                f"{source} has the columns {', '.join(schema.names)}; "
                "it needs an `image` column of encoded image files and a `label` column"
            )
        target = find_column([name for name in schema.names if name != label], TARGET_COLUMNS, source)
        splits = {name: named.get(name) for name in split_columns(schema.names) if name != label}
        return cls(image, label, target, named.get(label), splits)

    @property
    def answers(self) -> list[str]:
        return [self.label, *filter(None, [self.target]), *self.splits]

    def part(self, reader: ImageReader, answers: pa.Table, source: object) -> Part:
        names = [f"row {row}" for row in range(len(answers))]
        targets = answers[self.target].to_pylist() if self.target else None
        marks = {column: answers[column].to_pylist() for column in self.splits}
        for column, stored in self.splits.items():
            marks[column] = list(map(dict(enumerate(stored)).get, marks[column])) if stored else marks[column]
        listing = Listing(reader, names, answers[self.label].to_pylist(), targets, self.classes)
        return listing, split_cells(marks, source)


def stored_image(cell: Any, folder: Path) -> Stored:
    """The image in one cell of an image column: its bytes, or else its path. An empty cell fails to decode."""
    if not isinstance(cell, dict):
        return cell or b""
    if cell["bytes"] or not cell.get("path"):
        return cell["bytes"] or b""
    zipped = ZIPPED.fullmatch(cell["path"])
    return unzipped(zipped["member"], folder / zipped["archive"]) if zipped else folder / cell["path"]


def read_parquet(source: Path, split: str) -> Listing:
    """The rows of a Parquet file, or of the files in a folder, that belong to `split`."""
    parts = files_by_split(source) if source.is_dir() else {"": [source]}

    def read(name: str) -> Part:
        if source.is_dir():
            check_shards(parts[name])
        columns, answers = _answers(parts[name])
        return columns.part(RowGroups(parts[name], columns.image), answers, source)

    return read_split(parts, read, split, source)


def read_split(names: Collection[str], read: Callable[[str], Part], split: str, source: object) -> Listing:
    """The rows for `split`, of a data set whose splits may be in the `names` of its parts or in a column."""
    read = cache(read)
    name = next(iter(names))
    # A data set with its splits in a column is often stored whole under the name "train".
    if len(names) > 1 or (name and not any(map(split_in, set(read(name)[1] or ())))):
        name = choose_split([*filter(None, names)], split, source, lambda name: has_labels(read(name)[0].labels))
    listing, cells = read(name)
    # A split that was cut from another keeps that one's name in its column.
    if not cells or (len(names) > 1 and len(set(cells)) == 1):
        return listing
    return listing.take(rows_of_split(cells, listing.labels, split, source, listing.names.__getitem__))


def _answers(files: list[Path]) -> tuple[Columns, pa.Table]:
    first, tables = None, []
    for file in files:
        try:
            with _opened(file) as handle, pq.ParquetFile(handle) as parquet:
                columns = Columns.of(parquet.schema_arrow, file)
                tables.append(parquet.read(columns.answers))
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{file} is not a whole Parquet file ({error}); copy or download it again") from None
        first = first or columns
        if columns != first:
            raise InputError(f"{file} has other columns or classes than {files[0]}; keep each data set in its folder")
    return columns, pa.concat_tables(tables, promote_options="permissive")


def _opened(file: Path) -> pa.NativeFile:
    return pa.OSFile(bytes(file))  # Arrow takes a path as text only if it is valid UTF-8.


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


class RowGroups:
    """Reads an image column. Parquet can only be read a row group at a time, so recent ones are kept."""

    def __init__(self, files: list[Path], column: str) -> None:
        self.files, self.column = files, column
        self.groups, sizes = [], []
        for file in files:
            with _opened(file) as handle:
                metadata = pq.read_metadata(handle)
            for number in range(metadata.num_row_groups):
                self.groups.append((file, number))
                sizes.append(metadata.row_group(number).num_rows)
        self.starts = [0, *accumulate(sizes)]
        self.recent: OrderedDict[int, pa.ChunkedArray] = OrderedDict()
        self.mapped: dict[int, pa.ChunkedArray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroups, (self.files, self.column)  # A loader's workers start without the caches.

    def fetch(self, rows: Sequence[int]) -> Iterator[Stored]:
        for group, members in groupby(rows, lambda row: bisect_right(self.starts, row) - 1):
            cells, folder = self._cells(group), self.groups[group][0].parent
            for row in members:
                yield stored_image(cells[row - self.starts[group]].as_py(), folder)

    def stamp(self, rows: Sequence[int]) -> object:
        return stamp_files(self.files)

    def _cells(self, group: int) -> pa.ChunkedArray:
        if group not in self.recent and group not in self.mapped:
            self._load(group)
        if group in self.mapped:
            return self.mapped[group]
        self.recent.move_to_end(group)
        return self.recent[group]

    def _load(self, group: int) -> None:
        file, number = self.groups[group]
        try:
            with _opened(file) as handle, pq.ParquetFile(handle, buffer_size=1 << 20, pre_buffer=False) as parquet:
                if parquet.metadata.row_group(number).total_byte_size > LARGE_GROUP_BYTES:
                    self.mapped[group] = _on_disk(parquet.iter_batches(64, [number], [self.column], use_threads=False))
                    return
                self.recent[group] = parquet.read_row_group(number, [self.column], use_threads=False).column(0)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"row group {number} of {file} cannot be read ({error}); check it and the disk") from None
        while len(self.recent) > 1 and sum(cells.nbytes for cells in self.recent.values()) > CACHE_BYTES:
            self.recent.popitem(last=False)


def _on_disk(batches: Iterator[pa.RecordBatch]) -> pa.ChunkedArray:
    """One column, unpacked into a nameless temporary file and mapped, so that any row costs one seek."""
    first = next(batches)
    with tempfile.TemporaryFile() as spill:
        with pa.ipc.new_stream(spill, first.schema) as writer:
            writer.write(first)
            for batch in batches:
                writer.write(batch)
        spill.flush()
        mapped = mmap.mmap(spill.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all().column(0)
