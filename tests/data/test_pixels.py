import dataclasses
import json
import struct
import zlib

import numpy as np
import pytest
import torch
from data.samples import noise, picture, png, put
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from squall.data import Resize, read_image


def palette_image():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "shown"),
    [
        (Image.new("L", (2, 2), 77), "a.png", {}, [77]),
        (Image.new("1", (2, 2), 1), "a.png", {}, [255]),
        (Image.new("LA", (2, 2), (0, 0)), "a.png", {}, [255]),
        (palette_image(), "a.gif", {}, [10, 200, 30]),
        (palette_image(), "a.png", {"transparency": 1}, [255, 255, 255]),
        (Image.new("RGBA", (2, 2), (255, 0, 0, 51)), "a.PNG", {}, [255, 204, 204]),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "a.tif", {}, [0, 255, 255]),
        (Image.new("I;16", (2, 2), 100 * 257), "a.png", {}, [100]),
        (Image.new("I;16B", (2, 2), 100 * 257), "a.tif", {}, [100]),
        (Image.new("F", (2, 2), 0.2), "a.tif", {}, [51]),
    ],
)
def test_each_mode_reads_as_a_viewer_shows_it(tmp_path, image, name, options, shown):
    image.save(tmp_path / name, **options)
    pixels = read_image(tmp_path / name)
    assert pixels.dtype == torch.uint8
    assert pixels[:, 0, 0].tolist() == shown


def test_exif_rotation_is_applied(tmp_path):
    pixels = noise(1)[0]
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(pixels).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png"), np.rot90(pixels, -1, (1, 2)))


@pytest.mark.parametrize("content", [png(noise(1, 40, 40)[0])[:900], b"", b"<html>"], ids=["cut", "empty", "text"])
def test_a_broken_file_is_named(tmp_path, content):
    with pytest.raises(ValueError, match=r"broken\.png cannot be read"):
        read_image(put(tmp_path / "broken.png", content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"gone\.png does not exist"):
        read_image(tmp_path / "gone.png")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [10_001, 50_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    small = png(noise(1)[0])
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    forged = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    with pytest.raises(ValueError, match=r"huge\.png is over the limit of 100 megapixels"):
        read_image(put(tmp_path / "huge.png", forged))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    size=st.sampled_from([(16, 16), (17, 17), (12, 20)]),
    crop=st.sampled_from([0.875, 0.95, 1.0]),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
    mode=st.sampled_from(["center", "squash"]),
)
def test_resize_equals_timms_evaluation_transform(shape, size, crop, interpolation, mode):
    from timm.data import create_transform

    image = picture(noise(1, *shape)[0])
    theirs = create_transform((3, *size), interpolation=interpolation, crop_pct=crop, crop_mode=mode, normalize=False)
    ours = Resize(size, crop, interpolation, squash=mode == "squash").apply(image)
    assert np.array_equal(np.asarray(ours).transpose(2, 0, 1), theirs(image))


def test_resize_survives_json():
    resize = Resize((8, 9), 0.9, "bicubic", 1)
    assert Resize(**json.loads(json.dumps(dataclasses.asdict(resize)))) == resize


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"size": 8}, "size=8"), ({"size": (0, 8)}, "height=0"), ({"crop": 87.5}, "crop"), ({"channels": 4}, "channels")],
)
def test_a_bad_resize_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Resize(**{"size": (8, 8), **settings})
