"""Reading a CSV of file names and labels."""

import csv
import io
import unicodedata
from pathlib import Path, PureWindowsPath

from squall.data.listing import (
    LABEL_COLUMNS,
    SPLIT_NAMES,
    TARGET_COLUMNS,
    Files,
    Listing,
    choose_split,
    find_column,
    is_system_file,
    plain,
)

FILE_COLUMNS = ("file", "filename", "filepath", "path", "image", "img", "imagepath", "imagefile", "imagename")
DELIMITERS = ",;\t|"

Row = tuple[int, list[str]]
"""A line number and the cells on that line."""


def read_sheet(path: Path, split: str) -> Listing:
    """The images that a CSV lists, in its order. Their paths start from the CSV's folder."""
    header, rows = _table(path)

    def column(accepted: tuple[str, ...]) -> list[str]:
        name = find_column(header, accepted, path)
        return [cells[header.index(name)] for _, cells in rows] if name else []

    parts = [part.lower() for part in column(("split",))]
    if chosen := choose_split([part for part in parts if part in SPLIT_NAMES], split, path):
        rows = [row for row, part in zip(rows, parts, strict=True) if part == chosen]
    elif len(set(parts)) > 1:
        raise ValueError(f"the `split` column of {path} has no `{split}`; write train or test in it, or remove it")
    rows = [row for row, file in zip(rows, column(FILE_COLUMNS), strict=True) if not _names_system_file(file)]

    files, labels, targets = column(FILE_COLUMNS), column(LABEL_COLUMNS), column(TARGET_COLUMNS)
    targets = targets if any(targets) else []
    for name, cells in (("file", files), ("label", labels), ("target", targets)):
        if "" in cells:
            raise ValueError(f"{path}, line {rows[cells.index('')][0]}, has no {name}; fill it in or remove the line")
    names = [_locate(file, path, line) for file, (line, _) in zip(files, rows, strict=True)]
    return Listing(Files(path.parent, names), names, labels, targets or None)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')") from None


def _table(path: Path) -> tuple[list[str], list[Row]]:
    """The header and the rows below it, each as long as the header. The header tells which delimiter is in use."""
    text = read_text(path)
    lines = text.split("\n")
    for start, line in enumerate(lines[:100]):
        for delimiter in DELIMITERS:
            header = [cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=delimiter), [])]
            names = set(map(plain, header))
            if names.intersection(FILE_COLUMNS) and names.intersection(LABEL_COLUMNS):
                return header, _rows("\n".join(lines[start + 1 :]), start + 1, header, delimiter, path)
    first = next((line for line in lines if line.strip()), "")
    raise ValueError(f"{path} has no header with the columns `file` and `label` (it starts {first!r:.80}); add one")


def _rows(text: str, above: int, header: list[str], delimiter: str, path: Path) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(above + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise ValueError(f"{path}, line {above + reader.line_num}, is not CSV ({error}); check its quotes") from None
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise ValueError(f"{path}, line {line}, has more cells than the header; quote those with {delimiter!r}")
        cells += [""] * (len(header) - len(cells))
    return [(line, cells) for line, cells in rows if any(cells) and cells != header]


def _names_system_file(file: str) -> bool:
    name = PureWindowsPath(file).name
    return is_system_file(name) or name == "Thumbs.db"


def _locate(file: str, sheet: Path, line: int) -> str:
    """The path of a listed file, from the sheet's folder."""
    written = PureWindowsPath(file)
    places = [written.as_posix()]
    if written.drive:  # The folder has left the Windows machine that wrote the sheet: keep the longest tail that fits.
        places += ["/".join(written.parts[start:]) for start in range(1, len(written.parts))]
    for place in places:
        # macOS stores an accent apart from its letter, and other systems store the two as one character.
        for spelled in (place, unicodedata.normalize("NFC", place), unicodedata.normalize("NFD", place)):
            if (sheet.parent / spelled).is_file():
                return spelled
    raise ValueError(
        f"{sheet}, line {line}, lists {file}, which does not exist; "
        f"restore it, or give its path from {sheet.parent.resolve()}, extension included"
    )
