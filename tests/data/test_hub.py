"""`hf:`, on local folders."""

import pickle
import zipfile

import numpy as np
import pytest
from data.samples import noise, png, put, write_parquet, write_tree

from squall import InputError
from squall.data import open_data

pytestmark = pytest.mark.usefixtures("hub_cache")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "pets").mkdir()
    return tmp_path / "pets"


def write_zip(path, names, **texts):
    with zipfile.ZipFile(path, "w") as archive:
        for name, pixels in zip(names, noise(len(names)), strict=True):
            archive.writestr(name, png(pixels))
        for name, text in texts.items():
            archive.writestr(name, text)


def test_zipped_class_folders_are_read(root):
    write_zip(root / "images.zip", ["cat/a.png", "dog/b [1].png"], **{"dog/notes.txt": "no image"})
    data = open_data(f"hf:{root}", classes=["dog", "cat"])
    assert data.labels.tolist() == [1, 0]
    assert np.array_equal(pickle.loads(pickle.dumps(data)).read([0, 1]), noise(2))


def test_zipped_images_with_a_list_of_labels_are_read(root):
    write_zip(root / "test.zip", ["a.png", "b.png"], **{"metadata.csv": "file_name,label\nb.png,3\na.png,5\n"})
    data = open_data(f"hf:{root}")
    assert data.labels.tolist() == [3, 5]
    assert np.array_equal(data.read([1, 0]), noise(2))


def test_splits_inside_a_zip_file_are_not_pooled(root):
    write_zip(root / "images.zip", ["test/0/a.png", "train/0/a.png", "train/1/a.png"])
    assert [open_data(f"hf:{root}", split).labels.tolist() for split in ("train", "test")] == [[0, 1], [0]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png", "b.png"], "has no labels"),
        (["0/a.png", "b.png"], r"b\.png.* is in no class folder"),
        (["fit/0/a.png", "fit/1/a.png", "check/0/a.png", "check/1/a.png"], "could be splits"),
    ],
)
def test_a_zip_file_whose_classes_are_unclear_is_refused(root, names, message):
    write_zip(root / "images.zip", names)
    with pytest.raises(InputError, match=message):
        open_data(f"hf:{root}", "train")


def test_a_zip_file_that_has_gone_is_named(root):
    file = write_parquet(root / "a.parquet", noise(1), [0], img=[{"bytes": None, "path": "zip://a.png::gone.zip"}])
    with pytest.raises(InputError, match=r"a\.png in .*gone\.zip cannot be read"):
        open_data(file).read([0])


def test_only_the_split_that_is_read_is_prepared(root, hub_cache):
    import datasets

    for label, part in enumerate(["train", "validation", "test", "test_ood"]):
        write_parquet(root / f"{part}.parquet", noise(1), [label])
    assert open_data(f"hf:{root}").labels.tolist() == [2]
    assert [file.name for file in hub_cache.rglob("*.arrow")] == ["pets-test.arrow"]
    assert list(datasets.load_dataset(str(root))) == ["train", "validation", "test"]
    assert open_data(f"hf:{root}").labels.tolist() == [2]


def test_a_card_declares_configs_splits_and_class_names(root):
    card = """---
configs:
- config_name: small
  data_files: [{split: train, path: a.parquet}, {split: test, path: b.parquet}]
dataset_info:
- config_name: small
  features: [{name: img, dtype: image}, {name: label, dtype: {class_label: {names: {'0': dog, '1': cat}}}}]
  splits: [{name: train, num_examples: 2}, {name: test, num_examples: 1}]
---
"""
    put(root / "README.md", card.encode())
    write_parquet(root / "a.parquet", noise(2), [0, 1])
    write_parquet(root / "b.parquet", noise(1), [1])
    data = open_data(f"hf:{root}:small")
    assert (data.classes, data.labels.tolist()) == (["dog", "cat"], [1])


def test_a_prepared_split_opens_without_a_connection(root, monkeypatch):
    for label, part in enumerate(["train", "test"]):
        write_parquet(root / f"{part}.parquet", noise(1), [label])
    monkeypatch.chdir(root.parent)
    before = open_data("hf:pets").fingerprint()
    root.rename("elsewhere")  # The name now stands for a repository on the hub, which is out of reach.
    assert open_data("hf:pets").fingerprint() == before


def test_a_split_column_chooses_the_rows(root):
    write_parquet(root / "train.parquet", noise(3), [0, 1, 2], split=["train", "test", "train"])
    assert np.array_equal(open_data(f"hf:{root}").read([0]), noise(3)[[1]])


@pytest.mark.parametrize("card", [False, True])
def test_class_folders_are_numbered_across_the_splits(root, card):
    write_tree(
        root,
        "train/cat/a.png",
        "train/dog/a.png",
        "train/train/a.png",
        "test/dog/a.png",
        "test/train/a.png",
        "test_ood/cat/a.png",
    )
    if card:
        put(root / "README.md", b"Pets")
    assert [open_data(f"hf:{root}", split).labels.tolist() for split in ("train", "test")] == [[0, 1, 2], [1, 2]]
