"""Every image that the data holds, or an error that names what cannot be read."""

import os
import sys

import numpy as np
import pytest
from data.samples import noise, put, write_folders, write_parquet, write_tree

from squall import InputError
from squall.data import open_data


class TestQuotes:
    @pytest.fixture
    def opened(self, tmp_path):
        def opened(notes, row="a.png,1,{}", header="file,label,note"):
            rows = [row.format(notes.get(line, "")) for line in range(2, 102)]
            return open_data(put(write_tree(tmp_path, "a.png", "a") / "set.csv", "\n".join([header, *rows]).encode()))

        return opened

    @pytest.mark.parametrize(
        ("notes", "layout"),
        [
            ({3: '"blurred'}, {}),
            ({3: '"blurred'}, {"row": "a,1,{}"}),
            ({3: '"blurred', 50: 'wide 5"'}, {}),
            ({3: '"blurred'}, {"row": '"a.png","1",{}'}),
            ({3: '"', 4: '"'}, {"row": "{},1,a.png", "header": "note,label,file"}),
        ],
    )
    def test_a_stray_one_does_not_swallow_rows(self, opened, notes, layout):
        with pytest.raises(InputError, match="line 3, has a quote that is not closed"):
            opened(notes, **layout)

    def test_proper_ones_are_fine(self, opened):
        assert len(opened({3: '"two, long\nlines"', 4: '5" wide', 5: '"spaced" '})) == 100


class TestFolders:
    @pytest.fixture
    def pets(self, tmp_path):
        return write_tree(tmp_path, "train/0/a.png", "val/0/a.png", "val/1/a.png")

    @pytest.mark.parametrize("link", ["val/0/b.png", "val/2", "val/1/more", "test"])
    @pytest.mark.parametrize("to_itself", [False, True])
    def test_a_link_that_leads_nowhere_is_named(self, pets, link, to_itself):
        (pets / link).symlink_to(pets / (link if to_itself else "gone"))
        with pytest.raises(InputError, match=f"{link} is a link"):
            open_data(pets)

    @pytest.mark.parametrize("target", ["val/1", "val", "."])
    def test_a_loop_is_named(self, pets, target):
        (pets / "val/1/again").symlink_to(pets / target)
        with pytest.raises(InputError, match=r"again.* leads back to"):
            open_data(pets)

    def test_sound_links_are_followed(self, pets):
        (pets / "val/2").symlink_to(pets / "train/0")
        (pets / "val/0/b.png").symlink_to("a.png")
        assert open_data(pets).labels.tolist() == [0, 0, 1, 2]

    def test_a_folder_that_cannot_be_read_is_named(self, pets, monkeypatch):
        def scandir(path, real=os.scandir):
            if path == pets / "val/1":
                raise PermissionError(13, "Permission denied", str(path))
            return real(path)

        monkeypatch.setattr(os, "scandir", scandir)
        with pytest.raises(InputError, match=r"Permission denied.*val/1"):
            open_data(pets)

    @pytest.mark.parametrize(
        ("file", "message"), [("val/2/scan.dcm", "val/2 holds no images"), ("val/b.png", r"b\.png is in no class")]
    )
    def test_a_class_without_images_or_an_image_without_a_class_is_named(self, pets, file, message):
        with pytest.raises(InputError, match=message):
            open_data(write_tree(pets, file))


class TestParquet:
    def test_a_missing_shard_is_refused(self, tmp_path):
        file = write_parquet(tmp_path / "test-00001-of-00002.parquet", noise(1), [0])
        with pytest.raises(InputError, match="1 of the 2 shards"):
            open_data(tmp_path)
        assert len(open_data(file)) == 1

    @pytest.mark.parametrize("link", ["test", "val/1.parquet"])
    def test_a_link_that_leads_nowhere_is_named(self, tmp_path, link):
        write_parquet(tmp_path / "val/0.parquet", noise(1), [0])
        (tmp_path / link).symlink_to("gone")
        with pytest.raises(InputError, match=f"{link} is a link"):
            open_data(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not allow such names")
class TestNamesThatAreNotUtf8:
    LATIN = os.fsdecode("café".encode("latin-1"))

    def test_images_are_read_and_their_names_can_be_saved(self, tmp_path):
        write_folders(tmp_path, noise(2), [self.LATIN, "thé"])
        data = open_data(tmp_path, "train")
        assert np.array_equal(data.read([0, 1]), noise(2))
        assert data.names == [r"caf\udce9/000.png", "thé/001.png"]
        assert data.classes == list(data.mapping) == [r"caf\udce9", "thé"]
        for classes in (data.classes, [self.LATIN, "thé"]):
            assert open_data(tmp_path, classes=classes[::-1]).labels.tolist() == [1, 0]

    def test_a_parquet_file_is_read(self, tmp_path):
        file = write_parquet(tmp_path / "a.parquet", noise(1), [0]).rename(tmp_path / f"{self.LATIN}.parquet")
        assert np.array_equal(open_data(file).read([0]), noise(1))
