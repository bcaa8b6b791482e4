"""Reading a Hugging Face data set through the `datasets` library."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from squall.data.listing import SPLIT_NAMES, Listing, choose_split
from squall.data.parquet import Columns, is_unlabelled, stored_image
from squall.data.pixels import Stored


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


def read_hub(name: str, split: str) -> Listing:
    """One split of `NAME` or `NAME:CONFIG`, which is a repository on the hub or a local folder."""
    try:
        import datasets
    except ImportError:
        raise ValueError(f"hf:{name} needs the `datasets` library; run pip install datasets") from None

    source = f"hf:{name}"
    configured = re.fullmatch(r"(.+):([\w.-]+)", name)
    try:
        splits = datasets.load_dataset(*(configured.groups() if configured else [name]))
    except Exception as error:  # The library has no common base for its errors.
        raise ValueError(f"{source} cannot be loaded ({error}); check the name and the connection") from None

    columns = {part: Columns.of(dataset.features.arrow_schema, source) for part, dataset in splits.items()}
    labelled = [part for part in splits if not is_unlabelled(splits[part].data[columns[part].label])]
    chosen = choose_split([part for part in labelled if part in SPLIT_NAMES], split, source)
    if not chosen:
        raise ValueError(f"{source} has no train or test split with labels; its splits are {', '.join(splits)}")
    return columns[chosen].listing(HubRows(splits[chosen], columns[chosen].image), splits[chosen].data.table)
