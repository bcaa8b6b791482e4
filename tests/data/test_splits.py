"""The right split or a refusal: never a class, and never pooled."""

import numpy as np
import pytest
from data.samples import noise, put, write_npz, write_parquet, write_tree

from squall import InputError
from squall.data import open_data

NAMES = [
    ("training_set", "test_set"),
    ("seg_train", "seg_test"),
    ("Train Images", "Test Images"),
    ("TrainData", "testset"),
    ("train2017", "val2017"),
    ("train", "dev"),
    ("train", "eval"),
    ("trainval", "hold-out"),
]


def in_folders(root, parts):
    return write_tree(root, *(f"{part}/{label}/a.png" for label, part in enumerate(parts)))


def in_parquet_files(root, parts):
    for label, part in enumerate(parts):
        write_parquet(root / f"{part}-00000-of-00001.parquet", noise(1), [label])
    return root


def in_parquet_folders(root, parts):
    for label, part in enumerate(parts):
        write_parquet(root / part / "0000.parquet", noise(1), [label])
    return root


def in_array_names(root, parts):
    arrays = {f"x_{part}": noise(1) for part in parts} | {f"{part}_labels": [n] for n, part in enumerate(parts)}
    np.savez(root / "set.npz", **arrays)
    return root / "set.npz"


def in_a_csv_column(root, parts, column="split"):
    rows = "".join(f"a.png,{label},{part}\n" for label, part in enumerate(parts))
    return put(write_tree(root, "a.png") / "labels.csv", f"file,label,{column}\n{rows}".encode())


def in_a_parquet_column(root, parts, column="split"):
    return write_parquet(root / "set.parquet", noise(len(parts)), range(len(parts)), **{column: parts})


def in_an_array(root, parts, column="split"):
    return write_npz(root / "set.npz", noise(len(parts)), range(len(parts)), **{column: parts})


COLUMNS = [in_a_csv_column, in_a_parquet_column, in_an_array]
LAYOUTS = [in_folders, in_parquet_files, in_parquet_folders, in_array_names, *COLUMNS]


def both(source, **options):
    return [open_data(source, split, **options).labels.tolist() for split in ("train", "test")]


@pytest.mark.parametrize("write", LAYOUTS)
@pytest.mark.parametrize("parts", [*NAMES, ("train", "test", "test_ood", "val"), ("train", "val", "test_ood", "extra")])
def test_every_format_knows_the_same_names(tmp_path, write, parts):
    assert both(write(tmp_path, parts)) == [[0], [1]]


@pytest.mark.parametrize("write", LAYOUTS)
@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (("train", "test_id", "test_ood"), "several splits"),
        (("train", "val", "validation"), "several splits"),
        (("train", "train_extra"), "no test split"),
    ],
)
def test_no_format_guesses_at_the_test_split(tmp_path, write, parts, message):
    with pytest.raises(InputError, match=message):
        open_data(write(tmp_path, parts))


@pytest.mark.parametrize("write", COLUMNS)
class TestColumns:
    @pytest.mark.parametrize("cell", ["tset", ""])
    def test_a_cell_that_names_no_split_is_refused(self, tmp_path, write, cell):
        with pytest.raises(InputError, match=f"(line 4|row 2), has '{cell}'"):
            open_data(write(tmp_path, ["train", "test", cell]))

    def test_letter_case_does_not_matter(self, tmp_path, write):
        assert both(write(tmp_path, ["train", "Test", "TEST "])) == [[0], [1, 2]]

    def test_another_name_counts_if_its_cells_are_splits(self, tmp_path, write):
        assert both(write(tmp_path, ["train", "test"], "subset")) == [[0], [1]]
        assert both(write(tmp_path, ["indoor", "outdoor"], "subset")) == [[0, 1], [0, 1]]

    def test_a_flag_is_refused(self, tmp_path, write):
        with pytest.raises(InputError, match="may mark its splits in `is_valid`"):
            open_data(write(tmp_path, [False, True], "is_valid"))


def test_the_rows_of_a_column_keep_their_images_and_targets(tmp_path):
    parts = ["test", "train", "train", "test", "test"]
    write_parquet(tmp_path / "train-0.parquet", noise(5), range(5), split=parts, target=[5, 6, 7, 8, 9])
    data = open_data(tmp_path)
    assert (data.names, data.targets.tolist()) == (["row 0", "row 3", "row 4"], [5, 8, 9])
    assert np.array_equal(data.read([2, 0]), noise(5)[[4, 0]])


def test_a_csv_that_lists_the_folders_of_two_splits_is_refused(tmp_path):
    write_tree(tmp_path, "train/a.png", "test/b.png")
    with pytest.raises(InputError, match="add a `split` column"):
        open_data(put(tmp_path / "labels.csv", b"file,label\ntrain/a.png,0\ntest/b.png,1\n"))


def test_csv_files_may_have_the_other_names(tmp_path):
    put(write_tree(tmp_path, "a.png") / "Training_set.csv", b"file,label\na.png,0\n")
    put(tmp_path / "dev.CSV", b"file,label\na.png,1\n")
    assert both(tmp_path) == [[0], [1]]


class TestParquetFiles:
    @pytest.mark.parametrize(
        "names",
        [
            ["test-00000-of-00002-0123456789abcdef", "test-00001-of-00002-fedcba9876543210", "test_ood-00000-of-00001"],
            ["test_0", "test_1", "test_2019"],
            ["test/a", "test/b", "test_ood/a"],
            ["test/test-0", "test/test-1", "test_ood/test-0"],
            ["part-0", "part-1"],
        ],
    )
    def test_only_shards_are_joined(self, tmp_path, names):
        for label, name in enumerate(names):
            write_parquet(tmp_path / f"{name}.parquet", noise(1), [label])
        assert open_data(tmp_path).labels.tolist() == [0, 1]

    def test_files_with_unknown_names_are_refused(self, tmp_path):
        with pytest.raises(InputError, match="could be splits or shards"):
            open_data(in_parquet_files(tmp_path, ["fit", "check"]))


class TestFolders:
    @pytest.mark.parametrize(
        "layout", ["{part}/{part}/{name}/a.png", "{part}/images/{name}/a.png", "{name}/{part}/a.png"]
    )
    def test_splits_may_be_wrapped_or_lie_inside_the_classes(self, tmp_path, layout):
        for part, names in [("training_set", ["cat", "dog", "fox"]), ("test_set", ["cat", "fox"])]:
            write_tree(tmp_path, *(layout.format(part=part, name=name) for name in names))
        assert open_data(tmp_path, "train").classes == ["cat", "dog", "fox"]
        assert both(tmp_path, classes=["cat", "dog", "fox"]) == [[0, 1, 2], [0, 2]]

    @pytest.mark.parametrize(
        "folders",
        [
            ["fit/cat", "fit/dog", "check/cat", "check/dog"],
            ["a/a/cat", "a/a/dog", "b/b/cat", "b/b/dog"],
            ["train/cat", "train/dog", "mine"],
            ["training_set", "test_set"],
            ["seg_train", "seg_test"],
            ["cat", "dog", "test"],
        ],
    )
    def test_what_may_be_a_split_is_never_a_class(self, tmp_path, folders):
        write_tree(tmp_path, *(f"{folder}/a.png" for folder in folders))
        for classes in (None, ["cat", "dog"]):
            with pytest.raises(InputError, match="could be classes or splits"):
                open_data(tmp_path, "train", classes=classes)

    def test_a_class_list_settles_that_train_is_a_class(self, tmp_path):
        classes = ["bus", "car", "train"]
        write_tree(tmp_path, *(f"{name}/{time}/a.png" for name in classes for time in ("day", "night")))
        with pytest.raises(InputError, match=r"could be classes or splits.*classes\.txt"):
            open_data(tmp_path, "train")
        (tmp_path / "classes.txt").write_text("\n".join(classes))
        assert open_data(tmp_path, "train").labels.tolist() == [0, 0, 1, 1, 2, 2]

    def test_a_split_may_hold_a_class_of_its_own_name(self, tmp_path):
        write_tree(tmp_path, "train/bus/a.png", "train/train/a.png")
        assert open_data(tmp_path, "train", classes=["train", "bus"]).labels.tolist() == [1, 0]

    @pytest.mark.parametrize(
        "folders", [["bullet_train", "test_tube"], ["invalid", "valid"], ["cat/images", "dog/images"]]
    )
    def test_everyday_classes_are_left_alone(self, tmp_path, folders):
        write_tree(tmp_path, *(f"{folder}/a.png" for folder in folders))
        assert open_data(tmp_path, "train").labels.tolist() == [0, 1]
