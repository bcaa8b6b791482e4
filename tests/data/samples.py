"""Small data sets, written in each format."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def noise(count, height=6, width=5, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, channels, height, width), np.uint8)


def picture(pixels):
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def png(pixels):
    buffer = io.BytesIO()
    picture(pixels).save(buffer, "png")
    return buffer.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_folders(root, images, labels):
    for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        put(root / str(label) / f"{number:03}.png", png(pixels))
    return root


def write_tree(root, *paths):
    for path in paths:
        put(root / path, png(noise(1)[0]))
    return root


def write_csv(root, images, labels):
    files = [put(root / "img" / f"{number}.png", png(pixels)).name for number, pixels in enumerate(images)]
    with (root / "labels.csv").open("w", newline="", encoding="utf-8") as sheet:
        csv.writer(sheet).writerows([("file", "label"), *zip((f"img/{file}" for file in files), labels, strict=True)])
    return root / "labels.csv"


def write_parquet(path, images, labels, classes=None, label="label", group=3, **more):
    table = pa.table({"img": [{"bytes": png(pixels), "path": ""} for pixels in images], label: list(labels), **more})
    if classes:
        features = {"img": {"_type": "Image"}, label: {"names": classes, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=group)
    return path


def write_npz(path, images, labels, **more):
    np.savez_compressed(path, images=images, labels=labels, **more)
    return path


WRITERS = {
    "folders": write_folders,
    "csv": write_csv,
    "parquet": lambda root, images, labels: write_parquet(root / "set.parquet", images, labels),
    "npz": lambda root, images, labels: write_npz(root / "set.npz", images, labels),
}
