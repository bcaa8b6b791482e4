"""Reading a CSV of file names and labels."""

import csv
import io
import re
import unicodedata
from pathlib import Path, PureWindowsPath

from squall.core.errors import InputError
from squall.data.listing import (
    IMAGE_SUFFIXES,
    LABEL_COLUMNS,
    TARGET_COLUMNS,
    Files,
    Listing,
    find_column,
    is_system_file,
    plain,
)
from squall.data.splits import are_splits, rows_of_split, split_cells, split_columns, split_in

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

    rows = [row for row, file in zip(rows, column(FILE_COLUMNS), strict=True) if not _names_system_file(file)]
    marks = {name: [cells[header.index(name)] for _, cells in rows] for name in split_columns(header)}
    if parts := split_cells(marks, path):
        chosen = rows_of_split(parts, column(LABEL_COLUMNS), split, path, lambda row: f"line {rows[row][0]}")
        rows = [rows[row] for row in chosen]

    files, labels, targets = column(FILE_COLUMNS), column(LABEL_COLUMNS), column(TARGET_COLUMNS)
    targets = targets if any(targets) else []
    for name, cells in (("file", files), ("label", labels), ("target", targets)):
        if "" in cells:
            raise InputError(f"{path}, line {rows[cells.index('')][0]}, has no {name}; fill it in or remove the line")
    names = [_locate(file, path, line) for file, (line, _) in zip(files, rows, strict=True)]
    folders = {folder for above in {name.rpartition("/")[0] for name in names} for folder in above.split("/")}
    if not any(parts or ()) and not split_in(path.stem) and are_splits(folders):
        raise InputError(
            f"{path} lists images of several splits ({', '.join(sorted(filter(split_in, folders)))}); "
            "add a `split` column that says train or test"
        )
    return Listing(Files(path.parent, names), names, labels, targets or None)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')") from None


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
    raise InputError(f"{path} has no header with the columns `file` and `label` (it starts {first!r:.80}); add one")


def _rows(text: str, above: int, header: list[str], delimiter: str, path: Path) -> list[Row]:
    # Only an open quote can take in the blank line that is added here. csv's strict mode would tell as much, but it
    # also refuses a space after a closing quote.
    reader = csv.reader(io.StringIO(text + "\n\n"), delimiter=delimiter, skipinitialspace=True)
    rows: list[Row] = []
    line, unclosed = above + 1, "has a quote that is not closed on that line; close it or remove it"
    try:
        for cells in reader:
            if any(_holds_rows(cell, delimiter) for cell in cells if "\n" in cell):
                raise InputError(f"{path}, line {line}, {unclosed}")
            rows.append((line, [cell.strip() for cell in cells]))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}, is not CSV ({error}); check its quotes") from None
    if rows[-1][1]:
        raise InputError(f"{path}, line {rows[-1][0]}, {unclosed}")
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(f"{path}, line {line}, has more cells than the header; quote those with {delimiter!r}")
        cells += [""] * (len(header) - len(cells))
    return [(line, cells) for line, cells in rows if any(cells) and cells != header]


def _holds_rows(cell: str, delimiter: str) -> bool:
    """Whether a cell of several lines is rows between two stray quotes, and not a long note."""
    pieces = re.split(rf"[\n{re.escape(delimiter)}]", cell)
    return any(piece.strip('" ').lower().endswith(IMAGE_SUFFIXES) for piece in pieces)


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
    raise InputError(
        f"{sheet}, line {line}, lists {file}, which does not exist; "
        f"restore it, or give its path from {sheet.parent.resolve()}, extension included"
    )
