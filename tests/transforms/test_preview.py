"""The contact sheet."""

import numpy as np
import PIL.Image
import pytest
import torch
from transforms.oracle import photos

from squall import InputError
from squall.reports.preview import CAPTION, COLUMNS, GAP, TILE, contact_sheet


def test_the_sheet_shows_the_original_and_27_labelled_variants(tmp_path):
    image = photos(32, 32)[0]
    sheet = np.array(PIL.Image.open(contact_sheet(image, tmp_path / "sheet.png")))
    cells = sheet[GAP:, GAP:].reshape(4, TILE + CAPTION + GAP, COLUMNS, TILE + GAP, 3).swapaxes(1, 2)
    cells = cells.reshape(28, *cells.shape[2:])
    assert np.array_equal(cells[0, :TILE:7, :TILE:7], (image * 255).round().permute(1, 2, 0))
    assert len({cell[:TILE].tobytes() for cell in cells}) == len({cell[TILE:].tobytes() for cell in cells}) == 28


def test_the_seed_alone_decides_the_sheet(tmp_path):
    image, state = photos(20, 240)[0, :1], torch.get_rng_state()
    first, again, other = (contact_sheet(image, tmp_path / "sheet.JPG", seed).read_bytes() for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


def test_mistakes_name_their_cure(tmp_path):
    with pytest.raises(InputError, match=r"end it in \.png or \.jpg"):
        contact_sheet(photos(8, 8)[0], tmp_path / "sheet.txt")
    with pytest.raises(InputError, match=r"one image as \(C, H, W\)"):
        contact_sheet(photos(8, 8), tmp_path / "sheet.png")
