"""Having `datasets` download and prepare one split, where it would by itself prepare them all."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from squall.core.errors import InputError
from squall.data.listing import IMAGE_SUFFIXES
from squall.data.shards import split_of_file
from squall.data.splits import choose_split, split_in


class Repository:
    """`NAME` or `NAME:CONFIG`, on the hub or in a local folder.

    Attributes:
        files: The paths of each split's files within the repository. Without a connection, only the splits are known.
        is_bare_folder: Whether it is a local folder with no card to declare its splits.
    """

    def __init__(self, name: str) -> None:
        try:
            import datasets
        except ImportError:
            raise InputError(f"hf:{name} needs the `datasets` library; run pip install datasets") from None

        self.name, self.datasets = name, datasets
        self.is_bare_folder = Path(name).is_dir() and not Path(name, "README.md").exists()
        configured = re.fullmatch(r"(.+):([\w.-]+)", name)
        self.arguments = configured.groups() if configured else (name,)
        # The library takes a prepared folder to hold every split, so each of these is kept apart from its own.
        self.cache = Path(
            datasets.config.HF_DATASETS_CACHE, "squall", hashlib.sha256(ascii(name).encode()).hexdigest()[:16]
        )
        self.whole: Any = None
        with self._loading():
            try:
                self.whole = datasets.load_dataset_builder(*self.arguments)
            except ConnectionError:
                if not self.cache.is_dir():
                    raise
        self.files: dict[str, list[PurePosixPath]]
        if self.whole is None:
            self.files = {part.name: [] for part in sorted(self.cache.iterdir())}
        elif not self.whole.config.data_files:  # There is no connection, and the library's own cache has it all.
            self.files = {str(part): [] for part in self.whole.info.splits}
        else:
            base = (
                self.whole.base_path
                if "://" in self.whole.base_path
                else Path(self.whole.base_path).resolve().as_posix()
            )
            self.files = {
                str(part): [PurePosixPath(file.removeprefix(base).lstrip("/")) for file in files]
                for part, files in self.whole.config.data_files.items()
            }

    def prepare(self, part: str) -> Any:
        """The `datasets.Dataset` of one split."""
        kept = self._own_files(part)
        with self._loading():
            if self._is_prepared() and len(kept) == len(self.files[part]):
                return self.whole.as_dataset(part)
            builder = self.datasets.load_dataset_builder(*self.arguments, cache_dir=str(self.cache / part))
            if files := builder.config.data_files:
                builder.config.data_files = {part: [files[part][number] for number in kept]}
                if (
                    builder.name == "imagefolder"
                ):  # It would number just this split's classes, unless they are declared.
                    builder.config.drop_labels = builder.config.features is None
                for other in set(builder.info.splits or ()) - {part}:
                    del builder.info.splits[other]
                builder.download_and_prepare()
            return builder.as_dataset(part)

    def _is_prepared(self) -> bool:
        return self.whole is not None and Path(self.whole.cache_dir, "dataset_info.json").is_file()

    def _own_files(self, part: str) -> list[int]:
        """The places of the files that are really this split's: the library counts `test_ood` in with `test`."""
        names = [_split_of(file) for file in self.files[part]]
        of_data = {name for name, file in zip(names, self.files[part], strict=True) if file.stem != "metadata"}
        if len(of_data) < 2 or "" in of_data or not (split := split_in(part)):
            return list(range(len(names)))
        chosen = choose_split(of_data, split.role, f"hf:{self.name}")
        return [number for number, name in enumerate(names) if name in (chosen, "")]

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library has no common base for its errors.
            raise InputError(f"hf:{self.name} cannot be loaded ({error}); check the name and the connection") from None


def _split_of(file: PurePosixPath) -> str:
    if file.suffix.lower() not in IMAGE_SUFFIXES:
        return split_of_file(file) or ""
    folders = file.parent.parts
    return next(filter(split_in, folders[:-1] or folders), "")  # The last of several folders is the class.
