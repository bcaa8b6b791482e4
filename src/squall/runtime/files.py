"""Writing so that a kill or a full disk loses nothing finished, and reading what a release has stored."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from squall.core.errors import InputError
from squall.runtime.identity import differences

FORMAT = 1
SETTINGS, WEIGHTS, CONFIG = "settings.json", "model.safetensors", "config.json"
PARTIAL, LOCK = ".partial-", ".lock"
# A refusal names at most this many of the settings that differ.
MOST_CHANGES = 6


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It takes the place of `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL + path.name)
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Store `content`, stamped with the format version."""
    write_text(path, json.dumps({"format": FORMAT, **content}, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """What `write_json` stored, less the stamp. Refuses a format from a later release."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path} does not exist; is {path.parent} the folder that the run wrote?") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict) or not isinstance(version := content.pop("format", None), int):
        raise InputError(f"{path} has no `format` number, so Squall did not write it")
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT}; upgrade Squall")
    return content


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    # Cloning parts tied weights, which safetensors refuses to store.
    parted = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(parted, metadata))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is not a whole safetensors file, and Squall loads no pickles: {error}") from None


@contextmanager
def reserved(folder: Path, settings: Mapping[str, Any], writes: Collection[str] = ("[!.]*",)) -> Iterator[None]:
    """Hold `folder` for a job with these settings, having checked that any work in it is the same job's.

    Args:
        writes: Patterns for the files that the job may replace. A folder that holds one from elsewhere is refused.
    """
    if folder.is_file():
        raise InputError(f"{folder} is a file; choose a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / LOCK, is_singleton=True)  # a job may hold its folder again, to save into it
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"another command is writing to {folder}; wait for it, or choose another folder") from None
    try:
        check_same_job(folder, json.loads(json.dumps(settings)), writes)
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):
                (folder / LOCK).unlink()
        lock.release()


def check_same_job(folder: Path, wanted: dict[str, Any], writes: Collection[str]) -> None:
    if not (folder / SETTINGS).exists():
        if any(any(folder.glob(pattern)) for pattern in writes):
            raise InputError(f"{folder} already holds other files; choose a new or empty folder")
    elif (stored := read_json(folder / SETTINGS)) == wanted:
        return
    # A job that stopped before it had finished anything leaves its folder free.
    elif any(path.name != SETTINGS for path in folder.glob("[!.]*")):
        if changes := list(differences(stored, wanted)):
            raise InputError(
                f"{folder} holds a run with other settings ({'; '.join(changes[:MOST_CHANGES])}); choose another folder"
            )
        if wanted.get("parts", {}).keys() <= stored.get("parts", {}).keys():
            return
    write_json(folder / SETTINGS, wanted)
