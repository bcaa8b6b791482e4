"""Opening data in any of its forms."""

from collections.abc import Sequence
from pathlib import Path

from squall.core.errors import InputError
from squall.core.validation import one_of
from squall.data.arrays import read_npz
from squall.data.audited import as_audited
from squall.data.downloads import find_download, read_download
from squall.data.folders import read_folders
from squall.data.imageset import ImageSet
from squall.data.labels import CLASSES_FILE, number_labels
from squall.data.listing import Listing, is_system_file
from squall.data.resize import Resize
from squall.data.shards import parquet_files
from squall.data.sheets import read_sheet, read_text
from squall.data.splits import SPLITS, choose_split, is_plain_split

PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".bin", ".joblib")
SHEETS = (".csv", ".tsv", ".txt")
FORMS = (
    "a folder of class folders, a CSV of `file` and `label`, Parquet, an .npz, torchvision's CIFAR or MNIST, or hf:NAME"
)
ALPHABETICAL = "alphabetical"


def open_data(
    source: str | Path, split: str = "test", *, resize: Resize | None = None, classes: Sequence[str] | None = None
) -> ImageSet:
    """List the images in `source` and number their labels. Pixels are decoded when they are read.

    Args:
        source: A folder of class folders, a CSV, a Parquet file or folder, an .npz, a CIFAR or MNIST folder that
            torchvision downloaded, or `hf:NAME`.
        split: "train" or "test". Data without splits is used whole.
        resize: The model's own resize. Without one, all images must have the same size.
        classes: The model's class names, in the order of its outputs; by default the lines of a `classes.txt` beside
            the data. Without either, labels that are names are sorted for "train" and refused for "test", since a guess
            at a trained model's order would give a wrong accuracy. "alphabetical" sorts the data's names, as
            torchvision's ImageFolder does.
    """
    one_of(SPLITS, split=split)
    if alphabetical := isinstance(classes, str) and classes == ALPHABETICAL:
        classes = None
    if classes is not None and (isinstance(classes, str) or not all(isinstance(name, str) for name in classes)):
        raise InputError(f"classes={classes!r:.60} must be a list of names, in the order of the model's outputs")
    listed = None
    if isinstance(source, str) and source.startswith("hf:"):
        from squall.data.hub import read_hub

        name = source.removeprefix("hf:")
        listed = _classes_beside(Path(name)) if Path(name).is_dir() else None
        listing = read_hub(name, split, classes or listed)
    else:
        path = Path(source).expanduser().absolute()
        try:
            listed = _classes_beside(path)
            listing = (_read_folder if path.is_dir() else _read_file)(path, split, classes or listed)
        except OSError as error:
            raise InputError(f"{source} cannot be read: {error}") from None
    if not listing.names:
        raise InputError(f"{source} lists no images; add some, or give other data")
    if alphabetical:
        classes = sorted(listing.classes or listed or set(map(str, listing.labels)))
    return ImageSet(listing, number_labels(listing, classes, split == "train", listed), resize)


def _read_file(path: Path, split: str, classes: Sequence[str] | None) -> Listing:
    suffix = path.suffix.lower()
    if suffix in PICKLES:
        raise InputError(f"{path} is a pickle, which can run any code, so Squall does not load it; give {FORMS}")
    if not path.exists():
        raise InputError(f"{path} does not exist; give {FORMS}")
    if suffix in SHEETS:
        return as_audited(read_sheet(path, split), path, classes)
    if suffix == ".npz":
        return read_npz(path, split)
    if suffix == ".parquet":
        from squall.data.parquet import read_parquet

        return read_parquet(path, split)
    raise InputError(f"{path} is in no format that Squall reads; give {FORMS}")


def _read_folder(folder: Path, split: str, classes: Sequence[str] | None) -> Listing:
    from squall.data.parquet import read_parquet

    files = sorted(file for file in folder.iterdir() if not is_system_file(file.name))
    sheets = [file for file in files if file.suffix.lower() in (".csv", ".tsv")]
    if parts := [file.name for file in sheets if is_plain_split(file.stem)]:
        return _read_file(folder / choose_split(parts, split, folder), split, classes)
    if whole := [file for file in sheets if file.stem.lower() == "labels"]:
        return _read_file(whole[0], split, classes)
    if not any(is_plain_split(file.name) for file in files) and (download := find_download(folder)):
        return read_download(*download, split)
    return read_parquet(folder, split) if parquet_files(folder) else read_folders(folder, split, classes)


def _classes_beside(path: Path) -> list[str] | None:
    file = (path if path.is_dir() else path.parent) / CLASSES_FILE
    return read_classes(file) if file.is_file() else None


def read_classes(file: Path) -> list[str]:
    """One name a line."""
    if not file.is_file():
        raise InputError(f"{file} does not exist; give a file with a class a line, or the word {ALPHABETICAL}")
    return [line.strip() for line in read_text(file).splitlines() if line.strip()]
