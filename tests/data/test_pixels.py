import dataclasses
import json
import struct
import zlib

import numpy as np
import pytest
import torch
from data.samples import noise, picture, png, put, write_npz
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from squall import InputError
from squall.data import Resize, open_data, read_image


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
        (Image.new("I;16", (2, 2), 200), "a.tif", {}, [1]),
        (Image.new("I;16", (2, 2), 200), "a.pgm", {}, [1]),
        (Image.new("I", (2, 2), 200), "a.tif", {}, [200]),
        (Image.new("I", (2, 2), 100 * 257), "a.tif", {}, [100]),
    ],
)
def test_each_mode_reads_as_a_viewer_shows_it(tmp_path, image, name, options, shown):
    image.save(tmp_path / name, **options)
    pixels = read_image(tmp_path / name)
    assert pixels.dtype == torch.uint8
    assert pixels[:, 0, 0].tolist() == shown


@pytest.mark.parametrize(("level", "kind"), [(51, "u1"), (51 * 257, "<u2"), (51 * 257, ">u2"), (0.2, "f4")])
def test_a_tiff_in_which_zero_is_white_is_not_inverted(tmp_path, level, kind):
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite(tmp_path / "a.tif", np.array([[0, level]], kind), photometric="miniswhite")
    assert read_image(tmp_path / "a.tif").tolist() == [[[255, 204]]]


@pytest.mark.parametrize("level", [-1, 70_000])
def test_integers_that_are_no_levels_of_grey_are_refused(tmp_path, level):
    Image.new("I", (2, 2), level).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=rf"a\.tif .* from {level} to"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(tmp_path, name, orientation):
    image = picture(noise(1)[0])
    image.getexif()[0x0112] = orientation
    image.save(tmp_path / name, exif=image.getexif())
    assert np.array_equal(read_image(tmp_path / name).permute(1, 2, 0), ImageOps.exif_transpose(image))


def exif_block(*entries):
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)


TURNED = struct.pack("<HHII", 0x0112, 3, 1, 6)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
@pytest.mark.parametrize(
    ("exif", "shape"),
    [
        (exif_block(TURNED, struct.pack("<HHI4s", 0x011A, 2, 3, b"72")), (3, 5, 6)),
        (exif_block(TURNED, struct.pack("<HHIf", 0x010F, 11, 1, 0.5)), (3, 5, 6)),
        (exif_block(struct.pack("<HHI4s", 0x0112, 2, 3, b"up")), (3, 6, 5)),
        (exif_block(TURNED, struct.pack("<HHII", 0x011A, 5, 1, 9999)), (3, 5, 6)),
        (b"Exif\0\0not a block of tags", (3, 6, 5)),
    ],
    ids=["text for a number", "a number for text", "text for the orientation", "cut short", "no tags"],
)
def test_malformed_exif_does_not_hide_the_image(tmp_path, name, exif, shape):
    picture(noise(1)[0]).save(tmp_path / name, exif=exif)
    assert read_image(tmp_path / name).shape == shape


@pytest.mark.parametrize("content", [png(noise(1, 40, 40)[0])[:900], b"", b"<html>"], ids=["cut", "empty", "text"])
def test_a_broken_file_is_named(tmp_path, content):
    with pytest.raises(InputError, match=r"broken\.png cannot be read"):
        read_image(put(tmp_path / "broken.png", content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.png does not exist"):
        read_image(tmp_path / "gone.png")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [10_001, 50_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    small = png(noise(1)[0])
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    forged = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    with pytest.raises(InputError, match=r"huge\.png is over the limit of 100 megapixels"):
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


@pytest.mark.parametrize(
    ("width", "side", "limit"), [(60_000, 224, "1,000 to 1"), (60_000, 8, "1,000 to 1"), (900, 512, "100 megapixels")]
)
def test_a_strip_that_would_be_scaled_to_a_huge_image_is_refused(tmp_path, width, side, limit):
    strip, resize = noise(1, 1, width), Resize((side, side))
    with pytest.raises(InputError, match=rf"strip\.png .*limit of {limit}"):
        read_image(put(tmp_path / "strip.png", png(strip[0])), resize)
    with pytest.raises(InputError, match=f"row 0 .*limit of {limit}"):
        open_data(write_npz(tmp_path / "a.npz", strip, [0]), resize=resize).load([0])
    assert read_image(tmp_path / "strip.png", Resize((8, 8), squash=True)).shape == (3, 8, 8)


def test_a_huge_size_is_refused():
    with pytest.raises(InputError, match="limit of 4,096 pixels"):
        Resize((100_000, 100_000))


def test_resize_survives_json():
    resize = Resize((8, 9), 0.9, "bicubic", 1)
    assert Resize(**json.loads(json.dumps(dataclasses.asdict(resize)))) == resize


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"size": 8}, "size=8"), ({"size": (0, 8)}, "height=0"), ({"crop": 87.5}, "crop"), ({"channels": 4}, "channels")],
)
def test_a_bad_resize_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Resize(**{"size": (8, 8), **settings})
