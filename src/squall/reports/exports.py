"""Tables for spreadsheets, and images for viewers."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from squall.data.audited import mark_as_outputs
from squall.reports.summary import class_name, image_name
from squall.results.figures import Figures
from squall.results.outcomes import LEAST_DISTANCE
from squall.runtime import files

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_table(path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    """A CSV file in which no text can be taken for a formula. Beyond ASCII, Excel needs a byte order mark.

    With `columns` given, the rows are taken one at a time.
    """

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return "'" + value if value.lstrip(" ").startswith(FORMULA_STARTS) else value
        return f"{value:.6g}" if isinstance(value, float | np.floating) else value

    if not columns:
        rows = list(rows)
        columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    writer.writerows({name: cell(value) for name, value in row.items()} for row in rows)
    content = text.getvalue()
    files.write_text(path, content if content.isascii() else "\ufeff" + content)


def most_frequent(predictions: np.ndarray) -> int:
    classes, counts = np.unique(predictions, return_counts=True)
    return int(classes[counts.argmax()])


def write_per_image(result: Figures, path: Path) -> None:
    write_table(path, per_image_rows(result), list(next(per_image_rows(result))))


def per_image_rows(result: Figures) -> Iterator[dict[str, Any]]:
    outcomes = result.outcomes
    columns: dict[str, np.ndarray] = {
        "clean": outcomes.hits(outcomes.clean).mean(1),
        "robust": outcomes.hits(outcomes.attacked).mean(1),
        "plain_pgd": outcomes.hits(outcomes.plain).mean(1),
        "distance": outcomes.distance,
    }
    if outcomes.targets is not None:
        columns |= {"target": outcomes.targets, "success": 1 - result.resisted.mean(1)}
    if (reject := result.settings.get("reject")) is not None:
        columns["rejected"] = (outcomes.attacked == reject).mean(1)
    for name, answers in (("own_attack", outcomes.own), ("baseline", outcomes.baseline)):
        columns |= {} if answers is None else {name: outcomes.hits(answers).mean(1)}
    if LEAST_DISTANCE in outcomes.evidence:
        columns["least_distance"] = outcomes.evidence[LEAST_DISTANCE]
    return (
        {
            "index": row,
            "name": image_name(result, row),
            "label": label,
            "class": class_name(result, label),
            "clean_answer": class_name(result, most_frequent(outcomes.clean[row])),
            "attacked_answer": class_name(result, most_frequent(outcomes.attacked[row])),
            **{name: values[row] for name, values in columns.items()},
        }
        for row, label in enumerate(outcomes.labels.tolist())
    )


def picture(image: Tensor) -> Image.Image:
    """A float `(C, H, W)` image in [0, 1] on 256 levels. Of two channels, or more than four, the first is shown."""
    pixels = (image * 255).round().byte().permute(1, 2, 0).numpy()
    return Image.fromarray(pixels if len(image) in (3, 4) else pixels[..., 0])


def write_pngs(result: Figures, folder: Path) -> None:
    """A file for each adversarial image, and a labels.csv that makes the folder DATA for another command."""
    names = [f"{row:06}.png" for row in range(len(result.outcomes.labels))]
    for name, image in zip(names, (image for batch in result.read_adversarial() for image in batch), strict=True):
        with files.replacing(folder / name) as partial:
            picture(image).save(partial)
    mark_as_outputs(folder / "labels.csv", result.about.get("classes"))
    labels = result.outcomes.labels.tolist()
    write_table(folder / "labels.csv", ({"file": n, "label": label} for n, label in zip(names, labels, strict=True)))
