"""Where an audit keeps each finished batch: in memory, or in a folder from which it can resume."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from numpy.typing import NDArray
from torch import Tensor

from squall.runtime import files

IMAGES = "adversarial"


class Records:
    """Records by chunk number. In a `folder`, their images are read only when they are asked for."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.held: dict[int, dict[str, Tensor]] = {}

    @classmethod
    def temporary(cls) -> "Records":
        records = cls(Path(tempfile.mkdtemp(prefix="squall-")))
        weakref.finalize(records, shutil.rmtree, str(records.folder), ignore_errors=True)
        return records

    def paths(self) -> dict[int, Path]:
        found = self.folder.glob("[0-9]*.safetensors") if self.folder else ()
        return dict(sorted((int(path.stem), path) for path in found))

    def put(self, number: int, record: dict[str, Tensor]) -> None:
        if self.folder is None:
            self.held[number] = record
        else:
            files.write_tensors(self.folder / f"{number:06}.safetensors", record)

    def read(self) -> Iterator[dict[str, NDArray[Any]]]:
        """Each record in order, without its images."""
        for record in self.held.values():
            yield {name: values.numpy() for name, values in record.items() if name != IMAGES}
        for path in self.paths().values():
            with safetensors.safe_open(path, "np") as stored:
                yield {name: stored.get_tensor(name).copy() for name in stored.keys() if name != IMAGES}  # noqa: SIM118

    def images(self) -> Iterator[Tensor]:
        yield from (record[IMAGES] for record in self.held.values())
        for path in self.paths().values():
            yield from read_images(path)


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
