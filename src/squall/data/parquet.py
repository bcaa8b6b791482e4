"""Reading Parquet files in the Hugging Face layout, without holding them in memory."""

import json
import mmap
import tempfile
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from squall.data.listing import (
    LABEL_COLUMNS,
    TARGET_COLUMNS,
    ImageReader,
    Listing,
    choose_split,
    find_column,
    is_system_file,
    split_in,
    stamp_files,
)
from squall.data.pixels import Stored

CACHE_BYTES = 128 << 20
LARGE_GROUP_BYTES = 64 << 20


@dataclass(frozen=True)
class Columns:
    """Which column of an Arrow table holds what, and the class names in its `huggingface` metadata."""

    image: str
    label: str
    target: str | None
    classes: list[str] | None

    @classmethod
    def of(cls, schema: pa.Schema, source: object) -> "Columns":
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        named = {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
        images = [field.name for field in schema if _holds_images(field.type)]
        image = images[0] if len(images) == 1 else find_column(images, ("image", "img"), source)
        label = find_column(schema.names, LABEL_COLUMNS, source) or (next(iter(named)) if len(named) == 1 else None)
        if not image or not label:
            raise ValueError(
                f"{source} has the columns {', '.join(schema.names)}; "
                "it needs an `image` column of encoded image files and a `label` column"
            )
        target = find_column([name for name in schema.names if name != label], TARGET_COLUMNS, source)
        return cls(image, label, target, named.get(label))

    @property
    def answers(self) -> list[str]:
        return [self.label, self.target] if self.target else [self.label]

    def listing(self, reader: ImageReader, answers: pa.Table) -> Listing:
        names = [f"row {row}" for row in range(len(answers))]
        targets = answers[self.target].to_pylist() if self.target else None
        return Listing(reader, names, answers[self.label].to_pylist(), targets, self.classes)


def stored_image(cell: Any, folder: Path) -> Stored:
    """The image in one cell of an image column: its bytes, or else its path. An empty cell fails to decode."""
    if isinstance(cell, dict):
        return cell["bytes"] or (folder / cell["path"] if cell.get("path") else b"")
    return cell or b""


def is_unlabelled(labels: pa.ChunkedArray) -> bool:
    """Whether a split's labels are withheld, as the hub marks those of competitions."""
    return set(labels.unique().to_pylist()) <= {-1, None}


def parquet_files(folder: Path) -> list[Path]:
    """The Parquet files nearest to the top of `folder`. A hub repository keeps them up to two folders down."""
    for depth in range(3):
        found = folder.glob("*/" * depth + "*.parquet")
        if files := [file for file in found if not any(map(is_system_file, file.relative_to(folder).parts))]:
            return sorted(files)
    return []


def read_parquet(source: Path, split: str) -> Listing:
    """The rows of a Parquet file, or of those files in a folder that belong to `split`."""
    splits: dict[str | None, list[Path]] = {} if source.is_dir() else {None: [source]}
    for file in parquet_files(source) if source.is_dir() else []:
        splits.setdefault(split_in(file.name) or split_in(str(file.parent.relative_to(source))), []).append(file)
    chosen = choose_split(splits, split, source)
    columns, answers = _answers(splits[chosen])
    if chosen and is_unlabelled(answers[columns.label]):
        chosen = choose_split(splits.keys() - {chosen}, split, source) or chosen
        columns, answers = _answers(splits[chosen])
    return columns.listing(RowGroups(splits[chosen], columns.image), answers)


def _answers(files: list[Path]) -> tuple[Columns, pa.Table]:
    if len({file.parent for file in files}) > 1:
        raise ValueError(f"there are several data sets, in {files[0].parent} and {files[-1].parent}; give one of them")
    first, tables = None, []
    for file in files:
        try:
            with pq.ParquetFile(file) as parquet:
                columns = Columns.of(parquet.schema_arrow, file)
                tables.append(parquet.read(columns.answers))
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{file} is not a whole Parquet file ({error}); copy or download it again") from None
        first = first or columns
        if columns != first:
            raise ValueError(f"{file} has other columns or classes than {files[0]}; keep each data set in its folder")
    return columns, pa.concat_tables(tables, promote_options="permissive")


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
            metadata = pq.read_metadata(file)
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
            with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as parquet:
                if parquet.metadata.row_group(number).total_byte_size > LARGE_GROUP_BYTES:
                    self.mapped[group] = _on_disk(parquet.iter_batches(64, [number], [self.column], use_threads=False))
                    return
                self.recent[group] = parquet.read_row_group(number, [self.column], use_threads=False).column(0)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"row group {number} of {file} cannot be read ({error}); check it and the disk") from None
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
