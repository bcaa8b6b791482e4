"""Reading a folder of class folders."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from squall.core.errors import InputError
from squall.data.classes import ClassIndex
from squall.data.labels import CLASSES_FILE
from squall.data.listing import Files, Listing
from squall.data.splits import (
    FILLERS,
    are_splits,
    choose_split,
    is_plain_split,
    is_unused_split,
    rows_of_split,
    split_in,
)
from squall.data.walking import images_below, images_in, subfolders

# Names of splits that are also everyday classes: among `bus` and `car`, or beside `invalid`.
ALSO_CLASSES = ("train", "valid")


def read_folders(root: Path, split: str, classes: Sequence[str] | None) -> Listing:
    """Every image below each class folder of `root`, or of its folder for `split`, in order of name.

    The model's `classes` settle whether folders are classes where they could also be splits.
    """
    top = root
    if _holds_splits(root, classes):
        parts = {folder.name: folder for folder in subfolders(root)}
        top = _unwrapped(parts[choose_split(parts, split, root, lambda name: _has_folders(parts[name]))])
    names = _class_images(top)
    labels = [name.partition("/")[0] for name in names]
    listing = Listing(Files(top, names), names, labels)

    inner = [name.split("/")[1] if name.count("/") > 1 else "" for name in names]
    if len(set(labels)) == 1 and all(inner):
        raise InputError(f"{top} holds just one folder, with more folders inside; did you mean {top / labels[0]}?")
    if top == root and are_splits(inner):  # cat/train/1.jpg beside cat/test/2.jpg
        if stray := next((name for name, part in zip(names, inner, strict=True) if not split_in(part)), None):
            raise InputError(f"{top / stray} is in none of its class's splits; move it into one")
        listing = listing.take(rows_of_split(inner, labels, split, top, names.__getitem__))
    if (doubt := _doubt(top, listing.names)) and not _are_classes(top, classes):
        raise InputError(
            f"the folders in {top} could be classes or splits, as {doubt}; if they are splits, call them train and "
            f"test and give each its class folders, and if they are classes, list them in {root / CLASSES_FILE}"
        )
    return listing


def _holds_splits(root: Path, classes: Sequence[str] | None) -> bool:
    """Whether the folders in `root` are surely splits, and one of them has class folders."""
    folders = subfolders(root)
    named = [folder for folder in folders if split_in(folder.name)]
    if not any(map(_has_folders, named)):
        return False
    if are_splits(folder.name for folder in named):
        return True
    others = (folder for folder in folders if folder not in named and not is_unused_split(folder.name))
    return not any(any(images_below(folder)) for folder in others) and not _are_classes(root, classes)


def _unwrapped(folder: Path) -> Path:
    """Below any folder that only repeats the split or says `images`, as unpacking an archive leaves them."""
    inside, split = subfolders(folder), split_in(folder.name)
    if len(inside) != 1 or images_in(folder) or inside[0].is_symlink():
        return folder
    again = split_in(inside[0].name)
    repeats = split and again and again.kind == split.kind and again.further in ((), split.further)
    return _unwrapped(inside[0]) if repeats or inside[0].name.lower() in FILLERS else folder


def _has_folders(folder: Path) -> bool:
    return bool(subfolders(_unwrapped(folder)))


def _class_images(top: Path) -> list[str]:
    found = {folder: list(images_below(folder, f"{folder.name}/", (top.resolve(),))) for folder in subfolders(top)}
    if not any(found.values()):
        raise InputError(
            f"{top} holds no class folders with images; put each image in a folder named after its class, "
            "or list the images in a CSV with the columns `file` and `label`"
        )
    if empty := next((folder for folder, names in found.items() if not names), None):
        raise InputError(f"the class folder {empty} holds no images; add them, or move it out of {top}")
    if loose := images_in(top):
        raise InputError(f"{top / loose[0]} is in no class folder; move it into one, or out of {top}")
    return [name for names in found.values() for name in names]


def _doubt(top: Path, names: Sequence[str]) -> str | None:
    """Why the folders in `top`, with the images `names`, may be splits."""
    paths = {tuple(name.split("/")[:-1]) for name in names}
    folders = sorted({path[0] for path in paths})
    for folder in filter(split_in, folders):
        if not images_in(top / folder) and _has_folders(top / folder):
            return f"`{folder}` is named like a split and holds more folders"
        if is_plain_split(folder) and (folder.lower() not in ALSO_CLASSES or len(folders) == 1):
            return f"`{folder}` is named like a split"
    if are_splits(folders):
        return f"{' and '.join(f'`{folder}`' for folder in folders if split_in(folder))} are named like splits"
    if shared := shared_folders(paths):
        return f"several hold the same folders, such as `{shared[0]}` and `{shared[1]}`"
    return None


def shared_folders(paths: Collection[tuple[str, ...]]) -> list[str]:
    """The folders that several of the top folders in `paths` hold, as splits hold classes. One is not enough."""
    for depth in (1, -1):
        holders = Counter(inner for _, inner in {(path[0], path[depth]) for path in paths if len(path) > 1})
        if len(shared := sorted(inner for inner, count in holders.items() if count > 1)) > 1:
            return shared
    return []


def _are_classes(top: Path, classes: Sequence[str] | None) -> bool:
    """Whether the model has a class for each folder in `top`, and not for each folder inside those."""
    if not classes:
        return False
    index, folders = ClassIndex(classes), subfolders(top)
    inner = {below.name for folder in folders for below in subfolders(folder)}
    return all(index.candidates(folder.name) for folder in folders) and not (
        inner and all(map(index.candidates, inner))
    )
