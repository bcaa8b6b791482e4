import pickle
import unicodedata

import numpy as np
import pytest
import torch
from data.samples import WRITERS, noise, picture, png, put, write_csv, write_folders, write_npz, write_parquet
from hypothesis import given, settings
from hypothesis import strategies as st

from squall import InputError
from squall.data import Resize, open_data, parquet


@pytest.mark.parametrize("form", WRITERS)
@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    labels=st.lists(st.integers(0, 9), min_size=1, max_size=9).map(sorted),
    shape=st.tuples(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3])),
    draws=st.data(),
)
def test_any_rows_read_back_exactly(tmp_path_factory, form, labels, shape, draws):
    images = noise(len(labels), *shape)
    data = open_data(WRITERS[form](tmp_path_factory.mktemp(form), images, labels))
    rows = draws.draw(st.lists(st.integers(0, len(labels) - 1)))
    assert data.labels.tolist() == labels
    assert np.array_equal(data.read(rows), images[rows])
    assert np.array_equal(pickle.loads(pickle.dumps(data)).read(rows), images[rows])


@pytest.mark.parametrize("form", WRITERS)
def test_every_format_resizes_alike(tmp_path, form):
    images, resize = noise(1, 9, 12, channels=1), Resize((5, 5), 0.8, "bicubic", channels=3)
    data = open_data(WRITERS[form](tmp_path, images, [0]), resize=resize)
    assert np.array_equal(data.read([0])[0], np.stack([resize.apply(picture(images[0]))] * 3))


@pytest.mark.parametrize(
    ("name", "message"),
    [("set.pkl", "pickle"), ("set.xlsx", "no format"), ("set.npz", "not a whole"), ("set.parquet", "not a whole")],
)
def test_other_files_are_refused(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        open_data(put(tmp_path / name, b"something else"))


def test_a_missing_source_and_an_unknown_split_are_refused(tmp_path):
    with pytest.raises(InputError, match="nowhere does not exist"):
        open_data(tmp_path / "nowhere")
    with pytest.raises(InputError, match="split='dev'"):
        open_data(tmp_path, "dev")


class TestFolders:
    def test_litter_is_never_a_class_or_an_image(self, tmp_path):
        write_folders(tmp_path, noise(2), ["cat", "dog"])
        put(tmp_path / "dog/more/LOUD.PNG", png(noise(1)[0]))
        for litter in [".DS_Store", "cat/._000.png", "cat/Thumbs.db", "__MACOSX/cat/a.png", ".ipynb_checkpoints/a.png"]:
            put(tmp_path / litter, b"litter")
        data = open_data(tmp_path, "train")
        assert data.classes == ["cat", "dog"]
        assert data.names == ["cat/000.png", "dog/001.png", "dog/more/LOUD.PNG"]

    def test_val_stands_in_for_a_test_folder_without_labels(self, tmp_path):
        write_folders(tmp_path / "Train", noise(3), [0, 1, 1])
        write_folders(tmp_path / "val", noise(2), [0, 1])
        put(tmp_path / "test/a.png", png(noise(1)[0]))
        assert [len(open_data(tmp_path, split)) for split in ("train", "test")] == [3, 2]

    def test_training_images_never_stand_in_for_test_images(self, tmp_path):
        write_folders(tmp_path / "train", noise(2), [0, 1])
        with pytest.raises(InputError, match="no test split"):
            open_data(tmp_path, "test")

    def test_a_class_may_be_called_train(self, tmp_path):
        assert open_data(write_folders(tmp_path, noise(2), ["bus", "train"]), "train").classes == ["bus", "train"]

    def test_a_folder_too_high_or_too_low_is_refused(self, tmp_path):
        write_folders(tmp_path / "pets", noise(2), [0, 1])
        with pytest.raises(InputError, match=r"did you mean .*pets"):
            open_data(tmp_path)
        with pytest.raises(InputError, match="no class folders"):
            open_data(tmp_path / "pets/0")


class TestCsv:
    @pytest.fixture
    def opened(self, tmp_path):
        for name in ("a.png", "é b.png"):
            put(tmp_path / "img" / name, png(noise(1)[0]))
        return lambda text, *split: open_data(put(tmp_path / "set.csv", text.encode()), *split)

    @pytest.mark.parametrize(
        "text",
        [
            "file,label,target\nimg/a.png,3,1\nimg/é b.png,0,2\n",
            "\ufeffFile;Label;TARGET\r\nimg\\a.png;3,0;1\r\n;;\r\n\r\n.\\img\\é b.png;0;2",
            "target\tlabel\tnote\tfile\n1\t3\tx, y\timg/a.png\n2\t0\t\timg/é b.png\n",
            'My labels, 2nd try\n\nFile name, True label, Target class\n"img/a.png", 3.0, 1\nimg/é b.png , 0, 2\n',
            "file,label,target,\nC:\\set\\img\\a.png,3.0e+00,1,\nimg/._a.png,1,1,\nC:\\set\\img\\é b.png,0,2,\n",
            unicodedata.normalize("NFD", "file,label,target\nimg/a.png,3,1\nimg/é b.png,0,2\n"),
        ],
    )
    def test_dialects_give_one_result(self, opened, text):
        data = opened(text)
        assert [unicodedata.normalize("NFC", name) for name in data.names] == ["img/a.png", "img/é b.png"]
        assert (data.labels.tolist(), data.targets.tolist()) == ([3, 0], [1, 2])

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ("img/a.png,3\n", "no header"),
            ("file,label\n", "lists no images"),
            ("file,class,category\nimg/a.png,1,2\n", "class, category"),
            ("file,label\nimg/a.png,1\nimg/gone.png,2\n", r"line 3, lists img/gone\.png"),
            ("title\nfile,label\nimg/a.png,\n", "line 3, has no label"),
            ("file,label\nimg/a.png,tench, Tinca tinca\n", "line 2, has more cells"),
            ("file,label\nimg/a.png,0\nimg/a.png,2\nimg/é b.png,n/a\n", r"b\.png has 'n/a'"),
            ("file,label\nimg/a.png,0\nimg/a.png,2\nimg/a.png,1.000\n", r"has '1\.000'"),
            ("file,label,split\nimg/a.png,0,A\nimg/a.png,0,B\n", "`split` column"),
        ],
    )
    def test_faults_are_named(self, opened, text, message):
        with pytest.raises(InputError, match=message):
            opened(text)

    def test_a_split_column_chooses_the_rows(self, opened):
        text = "file,label,split\nimg/a.png,0,train\nimg/é b.png,5,Val\n"
        assert [opened(text, split).labels.tolist() for split in ("train", "test")] == [[0], [5]]

    def test_other_encodings_are_refused(self, tmp_path):
        with pytest.raises(InputError, match="save it as UTF-8"):
            open_data(put(tmp_path / "set.csv", "file,label\n".encode("utf-16")))

    def test_a_folder_stands_for_its_labels_csv(self, tmp_path):
        assert open_data(write_csv(tmp_path, noise(2), [4, 2]).parent).labels.tolist() == [4, 2]


class TestParquet:
    @pytest.fixture
    def repository(self, tmp_path):
        images, classes = noise(9), ["dog", "cat"]
        write_parquet(tmp_path / "set/data/train-00000-of-00002.parquet", images[:4], [0, 1, 1, 0], classes)
        write_parquet(tmp_path / "set/data/train-00001-of-00002.parquet", images[4:7], [1, 1, 1], classes)
        write_parquet(tmp_path / "set/data/validation-00000-of-00001.parquet", images[7:], [1, 0], classes)
        write_parquet(tmp_path / "set/data/test-00000-of-00001.parquet", images[:1], [-1], classes)
        return tmp_path / "set"

    @pytest.mark.parametrize("prefix", ["", "hf:"])
    def test_shards_join_and_withheld_labels_are_passed_over(self, repository, prefix, request):
        if prefix:
            request.getfixturevalue("hub_cache")
        train, test = (open_data(f"{prefix}{repository}", split) for split in ("train", "test"))
        assert (train.classes, train.labels.tolist()) == (["dog", "cat"], [0, 1, 1, 0, 1, 1, 1])
        assert np.array_equal(train.read([6, 0, 4]), noise(9)[[6, 0, 4]])
        assert np.array_equal(test.read([0, 1]), noise(9)[7:])
        assert train.fingerprint() == open_data(f"{prefix}{repository}", "train").fingerprint()

    def test_shards_with_other_classes_are_refused(self, repository):
        write_parquet(repository / "data/train-00002.parquet", noise(1), [0], ["cat", "dog"])
        with pytest.raises(InputError, match="other columns or classes"):
            open_data(repository, "train")

    def test_the_label_column_may_have_another_name(self, tmp_path):
        assert len(open_data(write_parquet(tmp_path / "a.parquet", noise(1), [0], label="fine_label"))) == 1
        assert len(open_data(write_parquet(tmp_path / "b.parquet", noise(1), [0], ["cat"], label="pet"))) == 1
        with pytest.raises(InputError, match="has the columns img, pet"):
            open_data(write_parquet(tmp_path / "c.parquet", noise(1), [0], label="pet"))

    @pytest.mark.parametrize("limit", ["CACHE_BYTES", "LARGE_GROUP_BYTES"])
    def test_data_larger_than_memory_is_not_held(self, tmp_path, monkeypatch, limit):
        monkeypatch.setattr(parquet, limit, 1)
        images = noise(200, 32, 32)
        data = open_data(write_parquet(tmp_path / "set.parquet", images, [0] * 200, group=25))
        before = parquet.pa.total_allocated_bytes()
        rows = np.random.default_rng(0).permutation(200)
        assert all(np.array_equal(data.read(part), images[part]) for part in np.split(rows, 4))
        assert parquet.pa.total_allocated_bytes() - before < images.nbytes / 3


class TestNpz:
    def test_splits_and_channels_last(self, tmp_path):
        images = noise(3)
        last = np.asfortranarray(images.transpose(0, 2, 3, 1))
        np.savez(tmp_path / "set.npz", x_train=last[:2], y_train=[[0], [1]], x_test=last[2:], y_test=[[7]])
        assert np.array_equal(open_data(tmp_path / "set.npz", "train").read([0, 1]), images[:2])
        assert open_data(tmp_path / "set.npz", "test").labels.tolist() == [7]

    def test_grey_images_targets_and_class_names(self, tmp_path):
        data = open_data(write_npz(tmp_path / "a.npz", noise(2)[:, 0], [0, 1], targets=[1, 0], classes=["b", "a"]))
        assert (data.shape, data.targets.tolist(), data.classes) == ((1, 6, 5), [1, 0], ["b", "a"])

    def test_floats_are_never_rounded(self, tmp_path):
        images = np.random.default_rng(0).random((2, 3, 6, 5), np.float32)
        data = open_data(write_npz(tmp_path / "a.npz", images, [0, 1]))
        assert np.array_equal(data[1][0], images[1])
        with pytest.raises(InputError, match="uint8 would round"):
            data.read([0])

    @pytest.mark.parametrize(("stored", "wanted"), [(1, 3), (3, 1), (3, 3)])
    def test_floats_are_resized_as_floats(self, tmp_path, stored, wanted):
        file = write_npz(tmp_path / "a.npz", np.full((1, stored, 6, 5), 0.123), [0])
        images = open_data(file, resize=Resize((4, 4), channels=wanted)).load([0])
        torch.testing.assert_close(images, torch.full((1, wanted, 4, 4), 0.123))

    def test_floats_that_came_from_bytes_read_as_bytes(self, tmp_path):
        assert np.array_equal(open_data(write_npz(tmp_path / "a.npz", noise(2) / 255, [0, 1])).read([0, 1]), noise(2))

    @pytest.mark.parametrize(
        ("images", "labels", "message"),
        [
            (noise(2) * 1.0, [0, 1], "divide them by 255"),
            (noise(2).astype(int), [0, 1], "int64"),
            (noise(2).reshape(2, -1), [0, 1], r"shape \(2, 90\)"),
            (noise(0), [], "empty"),
            (noise(2), [0], r"shape \(1,\)"),
            (noise(2), [0, 0.5], r"row 1 has the label 0\.5"),
            (noise(2), np.array([0, None]), "pickle"),
        ],
    )
    def test_faults_are_named(self, tmp_path, images, labels, message):
        with pytest.raises(InputError, match=message):
            open_data(write_npz(tmp_path / "a.npz", images, labels))
