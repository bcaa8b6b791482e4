"""Where an audit keeps each finished batch: in memory, or in a folder from which it can resume."""

import json
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from squall.results.outcomes import EVIDENCE
from squall.runtime import files
from squall.runtime.identity import raw

Record = dict[str, Tensor]
"""All that is kept of a batch, on the CPU. Most entries have a row an image."""

IMAGES = "adversarial"
# The entries that hold images: those that are scored, and the audit's own where they are others.
LARGE = (IMAGES, "search/points")


class Records:
    """A record for each batch, by its number. In a `folder`, their images are read only when they are asked for."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.held: dict[int, Record] = {}

    @classmethod
    def temporary(cls) -> "Records":
        records = cls(Path(tempfile.mkdtemp(prefix="squall-")))
        weakref.finalize(records, shutil.rmtree, str(records.folder), ignore_errors=True)
        return records

    def numbers(self) -> list[int]:
        return sorted((int(path.stem) for path in self.folder.glob("[0-9]*.safetensors")) if self.folder else self.held)

    def put(self, number: int, record: Record) -> None:
        if self.folder is None:
            self.held[number] = record
        else:
            files.write_tensors(self.folder / f"{number:06}.safetensors", record, {"checksum": checksum(record)})

    def get(self, number: int, images: bool = True) -> Record:
        if self.folder is None:
            return {name: values for name, values in self.held[number].items() if images or name not in LARGE}
        with safetensors.safe_open(self.folder / f"{number:06}.safetensors", "pt") as stored:
            names = [name for name in stored.keys() if images or name not in LARGE]  # noqa: SIM118
            return {name: stored.get_tensor(name).clone() for name in names}

    def drop_damaged(self) -> None:
        """Delete the records that are not as they were written, so that their batches are made again."""
        for number in self.numbers() if self.folder else ():
            path = Path(self.folder or "", f"{number:06}.safetensors")
            with suppress(safetensors.SafetensorError), safetensors.safe_open(path, "pt") as stored:
                if stored.metadata() == {"checksum": checksum(self.get(number))}:
                    continue
            path.unlink()

    def joined(self) -> Record:
        """All the records end to end, without their images."""
        return joined([self.get(number, images=False) for number in self.numbers()])

    def images(self) -> Iterator[Tensor]:
        return (self.get(number)[IMAGES] for number in self.numbers())


def checksum(record: Record) -> str:
    return str(zlib.crc32(b"".join(raw(record[name]) for name in sorted(record))))


def joined(records: Sequence[Record]) -> Record:
    """The records end to end. Evidence that one of them lacks is NaN there."""

    def entry(record: Record, name: str) -> list[Tensor]:
        if name in record:
            return [record[name]]
        return [torch.full((len(record["labels"]),), torch.nan)] if name.startswith(EVIDENCE) else []

    names = dict.fromkeys(name for record in records for name in record)
    return {name: torch.cat([part for record in records for part in entry(record, name)]) for name in names}


def as_lines(items: Iterable[Any]) -> Tensor:
    """JSON lines as bytes, a form that can be stored beside tensors and joined like them."""
    return torch.tensor(list("".join(json.dumps(item) + "\n" for item in items).encode()), dtype=torch.uint8)


def from_lines(lines: Tensor) -> list[Any]:
    return [json.loads(line) for line in lines.numpy().tobytes().splitlines()]


def read_images(path: Path, size: int = 64) -> Iterator[Tensor]:
    """A file's images, a few at a time. It is opened anew for each, so that its mapped pages do not add up."""
    start, count = 0, 1
    while start < count:
        with safetensors.safe_open(path, "pt") as stored:
            images = stored.get_slice(IMAGES)
            count = images.get_shape()[0]
            yield images[start : min(start + size, count)].clone()
        start += size


def write_images(path: Path, batches: Iterator[Tensor], count: int) -> None:
    """One safetensors tensor, written a batch at a time, since the library's own writer needs it whole in memory."""
    first = next(batches)
    kind = {torch.float32: "F32", torch.float64: "F64"}[first.dtype]
    entry = {"dtype": kind, "shape": [count, *first.shape[1:]], "data_offsets": [0, count * first[0].nbytes]}
    header = json.dumps({IMAGES: entry}).encode()
    header += b" " * (-len(header) % 8)
    with files.replacing(path) as partial, partial.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + first.numpy().tobytes())
        for batch in batches:
            file.write(batch.numpy().tobytes())
