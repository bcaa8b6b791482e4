"""Images inside zip files, which `datasets` names as `zip://cat/1.png::/data/images.zip`."""

import os
import re
import zipfile
import zlib
from functools import lru_cache
from pathlib import Path

from squall.core.errors import InputError

ZIPPED = re.compile(r"zip://(?P<member>.+?)::(?P<archive>.+)", re.DOTALL)
OPEN_ARCHIVES = 16  # Opening one reads its whole index, and each that stays open takes a file handle.


def unzipped(member: str, archive: Path) -> bytes:
    try:
        return _opened(archive, archive.stat().st_mtime_ns, os.getpid()).read(member)
    except (OSError, KeyError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{member} in {archive} cannot be read ({error}); copy or download it again") from None


@lru_cache(maxsize=OPEN_ARCHIVES)
def _opened(archive: Path, changed: int, process: int) -> zipfile.ZipFile:
    """A forked worker must not share its parent's position in the file, so each `process` opens its own."""
    return zipfile.ZipFile(archive)
