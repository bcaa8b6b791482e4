"""Reading a Hugging Face data set through the `datasets` library."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from squall.core.errors import InputError
from squall.data.archives import ZIPPED
from squall.data.folders import read_folders, shared_folders
from squall.data.listing import IMAGE_SUFFIXES, Listing
from squall.data.parquet import Columns, Part, read_split, stored_image
from squall.data.pixels import Stored
from squall.data.repository import Repository
from squall.data.splits import FILLERS, are_splits, has_labels, is_plain_split, split_in


@dataclass(frozen=True)
class HubRows:
    """Reads the Arrow files that `datasets` keeps mapped from its cache."""

    dataset: Any
    column: str

    def fetch(self, rows: Sequence[int]) -> Iterator[Stored]:
        cells = self.dataset.data[self.column]
        return (stored_image(cells[row].as_py(), Path()) for row in rows)

    def stamp(self, rows: Sequence[int]) -> object:
        # The cache's folder names hold the revision, or for local files a hash of their dates.
        return [Path(file["filename"]).parts[-4:] for file in self.dataset.cache_files]


def read_hub(name: str, split: str, classes: Sequence[str] | None) -> Listing:
    """One split of `NAME` or `NAME:CONFIG`, which is a repository on the hub or a local folder."""
    source, repository = f"hf:{name}", Repository(name)
    files = [file for part in repository.files.values() for file in part]
    only_images = bool(files) and all(file.suffix.lower() in IMAGE_SUFFIXES for file in files)

    def read(part: str) -> Part:
        dataset = repository.prepare(part or "train")
        if dataset.info.builder_name == "imagefolder" and dataset.column_names == ["image"]:
            return _labelled_by_folder(dataset, source)
        columns = Columns.of(dataset.features.arrow_schema, source)
        return columns.part(HubRows(dataset, columns.image), dataset.data.table, source)

    if only_images and repository.is_bare_folder:
        listing = read_folders(Path(name).absolute(), split, classes)
    else:
        # `datasets` calls data without splits "train".
        unsplit = repository.is_bare_folder and not any(split_in(str(file)) for file in files)
        listing = read_split([""] if unsplit else list(repository.files), read, split, source)
        if not has_labels(listing.labels):
            raise InputError(f"{source} has no labels; put each image in a folder named after its class")
    # It numbers class folders by sorting those of all splits. Those inside another split's zip file are not known.
    numbers = {folder: number for number, folder in enumerate(sorted({file.parent.name for file in files}))}
    if only_images and numbers.keys() >= set(listing.labels):
        return replace(listing, labels=[numbers[str(label)] for label in listing.labels], classes=list(numbers))
    return listing


def _labelled_by_folder(dataset: Any, source: str) -> Part:
    """Each image with the name of its folder as its label, and with its split if a zip file holds several."""
    cells = [cell["path"] for cell in dataset.data["image"].to_pylist()]
    zipped = [ZIPPED.fullmatch(cell) for cell in cells]
    paths = [PurePosixPath(found["member"]) if found else Path(cell) for found, cell in zip(zipped, cells, strict=True)]
    rows = [row for row, path in enumerate(paths) if path.suffix.lower() in IMAGE_SUFFIXES]
    labels = [path.parent.name for path in paths]
    folders = {labels[row] for row in rows}
    if are_splits(folders) or all(is_plain_split(folder) or folder in ("", *FILLERS) for folder in folders):
        labels = [""] * len(paths)
    elif "" in folders:
        loose = next(cells[row] for row in rows if not labels[row])
        raise InputError(f"{loose} in {source} is in no class folder; move it into one, or remove it")
    listing = Listing(HubRows(dataset, "image"), [f"row {row}" for row in range(len(paths))], labels).take(rows)
    parts = [next(filter(split_in, paths[row].parts[:-2]), "") if zipped[row] else "" for row in rows]
    if not any(parts) and (shared := shared_folders({paths[row].parent.parts for row in rows if zipped[row]})):
        raise InputError(
            f"several zipped folders in {source} hold `{shared[0]}` and `{shared[1]}`, so they could be splits; "
            "unpack them, and call them train and test or merge them"
        )
    return listing, parts if any(parts) else None
