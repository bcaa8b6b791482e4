"""A labelled contact sheet: one image under each of the transforms."""

from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import torch
from torch import Tensor

from squall import transforms
from squall.core import validation
from squall.core.errors import InputError
from squall.defenses.barrage import Barrage
from squall.runtime import files, seeding

COLUMNS = 7
TILE = 224  # The longer side of a tile. Smaller images grow by a whole factor, so that their pixels stay sharp.
GAP = 8
CAPTION = 24
BARRAGE_DEPTHS = (5, 10)


def contact_sheet(image: Tensor, out: str | Path, seed: int = 0) -> Path:
    """Draw a float `(C, H, W)` image in [0, 1], its 25 transforms and two whole barrages into the picture file `out`.

    The transforms work at the image's own size, with parameters that follow from `seed`.
    """
    out = Path(out)
    kind = PIL.Image.registered_extensions().get(out.suffix.lower())
    if kind not in PIL.Image.SAVE or out.is_dir():
        raise InputError(f"out={str(out)!r} does not name a picture file; end it in .png or .jpg")
    if image.ndim != 3:
        raise InputError(f"image has shape {tuple(image.shape)}; give one image as (C, H, W)")
    images = validation.as_images(image[None])

    tiles = {"original": _picture(images)}
    with seeding.seeded(seed, "preview"):
        for transform in map(transforms.get, transforms.names()):
            label = transform.name if transform.suits(len(image)) else f"{transform.name} (needs colour)"
            tiles[label] = _picture(transform.apply(images, transform.draw(1, image.shape[1:])))
        tiles |= {f"Barrage(k={k})": _picture(Barrage(k)(images)) for k in BARRAGE_DEPTHS}
    with files.replacing(out) as partial:
        _lay_out(tiles).save(partial, kind)
    return out


def _picture(images: Tensor) -> PIL.Image.Image:
    levels = (images[0] * 255).round().to("cpu", torch.uint8).expand(3, -1, -1)
    picture = PIL.Image.fromarray(levels.permute(1, 2, 0).contiguous().numpy())
    picture.thumbnail((TILE, TILE))
    factor = TILE // max(picture.size)
    return picture.resize((picture.width * factor, picture.height * factor), PIL.Image.Resampling.NEAREST)


def _lay_out(tiles: dict[str, PIL.Image.Image]) -> PIL.Image.Image:
    height = tiles["original"].height
    across, down, rows = TILE + GAP, height + CAPTION + GAP, -(-len(tiles) // COLUMNS)
    sheet = PIL.Image.new("RGB", (COLUMNS * across + GAP, rows * down + GAP), "white")
    pen, font = PIL.ImageDraw.Draw(sheet), PIL.ImageFont.load_default(CAPTION * 3 // 4)
    for index, (label, tile) in enumerate(tiles.items()):
        left, top = GAP + index % COLUMNS * across, GAP + index // COLUMNS * down
        sheet.paste(tile, (left, top))
        pen.text((left, top + height + 2), label, "black", font)
    return sheet
