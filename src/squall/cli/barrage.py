"""`squall preview` and `squall surrogates`."""

from pathlib import Path
from typing import Annotated

import typer

from squall.cli import display
from squall.cli import options as o
from squall.core.errors import InputError

Size = Annotated[int | None, typer.Option(help="Resize and crop to this side first.")]


def preview(
    image: Annotated[Path, typer.Argument(help="An image file.")],
    out: Annotated[Path, typer.Option(help="The picture to write, ending in .png or .jpg.")],
    size: Size = None,
    seed: o.Seed = 0,
) -> None:
    """Show an image under each of the barrage's transforms. One larger than 512 pixels is shown at 224."""
    from squall.data import Resize, read_image
    from squall.reports.preview import contact_sheet

    pixels = read_image(image)
    if out.exists() and out.samefile(image):
        raise InputError(f"--out would replace {image} itself; choose another file")
    if side := size or (224 if max(pixels.shape) > 512 else None):
        pixels = read_image(image, Resize((side, side)))
    display.print_place("Contact sheet", contact_sheet(pixels / 255, out, seed))


def surrogates(
    data: o.Data,
    out: o.Out,
    steps: Annotated[int, typer.Option(help="Batches for each of the 25 networks.")] = 1000,
    size: Size = None,
    seed: o.Seed = 0,
    device: o.Device = None,
) -> None:
    """Train the networks that imitate the transforms, as BaRT's attack did. `audit --gradient OUT` uses them."""
    from squall.data import Resize, open_data
    from squall.runtime.processes import pick_device
    from squall.training.surrogates import train_surrogates

    def show(name: str, errors: dict[str, float]) -> None:
        print(f"{name:16} mean squared error {errors['error']:.5f} (the identity's: {errors['identity_error']:.5f})")

    images = open_data(data, "train", resize=Resize((size, size)) if size else None)
    train_surrogates(images, out, steps=steps, seed=seed, device=pick_device(device), progress=show)
    display.print_place("Surrogates", out)
