"""Listing folders, so that nothing in them is passed over because it cannot be read."""

import os
from collections.abc import Iterator
from pathlib import Path

from squall.core.errors import InputError
from squall.data.listing import IMAGE_SUFFIXES, is_system_file


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What `folder` holds, in order of name and without system files."""
    with os.scandir(folder) as scan:
        found = sorted((entry for entry in scan if not is_system_file(entry.name)), key=lambda entry: entry.name)
    for entry in found:
        if entry.is_symlink() and not (link := Path(entry)).exists():
            raise InputError(f"{link} is a link to {link.readlink()}, which leads nowhere; restore or remove it")
    return found


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if entry.is_dir()]


def images_in(folder: Path) -> list[str]:
    """The names of the images that lie directly in `folder`."""
    return [entry.name for entry in entries(folder) if _is_image(entry)]


def images_below(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The path of every image at any depth, from `folder`. Links are followed."""
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} leads back to {real}, which holds it; remove the link that makes this loop")
    for entry in entries(folder):
        if entry.is_dir():
            yield from images_below(Path(entry), f"{prefix}{entry.name}/", (*above, real))
        elif _is_image(entry):
            yield prefix + entry.name


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(IMAGE_SUFFIXES) and not entry.is_dir()
