import pytest
from data.samples import noise, write_csv, write_folders, write_parquet

from squall.data import open_data


@pytest.fixture(scope="module")
def imagenet():
    from timm.data import ImageNetInfo

    return ImageNetInfo().label_descriptions()


@pytest.fixture
def labelled(tmp_path):
    return lambda labels, *split, **more: open_data(write_csv(tmp_path, noise(len(labels)), labels), *split, **more)


@pytest.mark.parametrize("split", ["train", "test"])
def test_numbered_folders_keep_their_numbers(tmp_path, split):
    data = open_data(write_folders(tmp_path, noise(12), range(12)), split)
    assert [int(name.split("/")[0]) for name in data.names] == data.labels.tolist()
    assert data.mapping == {}


def test_names_follow_the_models_order(tmp_path):
    data = open_data(write_folders(tmp_path, noise(2), ["Sea_Lion", "cat"]), classes=["dog", "cat", "eel", "sea lion"])
    assert data.mapping == {"Sea_Lion": 3, "cat": 1}
    assert data.labels.tolist() == [3, 1]


def test_an_exact_name_wins(labelled):
    assert labelled(["a", "A"], classes=["A", "a"]).labels.tolist() == [1, 0]


@pytest.mark.parametrize("classes", [["7", "3"], ["blank", "3", "x", "7"]])
def test_numbers_may_be_names(labelled, classes):
    assert labelled([3, 7], classes=classes).labels.tolist() == [classes.index("3"), classes.index("7")]


def test_imagenet_ids_and_synonyms(labelled, imagenet):
    labels = ["n03126707", "n02012849", "great_white_shark", "Tinca tinca", "maillot, tank suit"]
    assert labelled(labels, classes=imagenet).labels.tolist() == [517, 134, 2, 0, 639]


def test_wordnet_ids_need_no_class_list(labelled):
    assert labelled(["n03126707", "n01440764"]).labels.tolist() == [517, 0]


def test_wordnet_ids_meet_names_in_a_small_model(labelled):
    assert labelled(["n01440764"], classes=["church", "tench"]).labels.tolist() == [1]
    assert labelled(["tench"], classes=["n03028079", "n01440764"]).labels.tolist() == [1]


@pytest.mark.parametrize(("name", "options"), [("crane", "134 .* or 517"), ("maillot", "638 .* or 639")])
def test_ambiguous_names_are_refused(labelled, imagenet, name, options):
    with pytest.raises(ValueError, match=options):
        labelled([name], classes=imagenet)


def test_an_unknown_name_gets_a_suggestion(labelled):
    with pytest.raises(ValueError, match=r"'horses' is not among .* did you mean 'horse'"):
        labelled(["horses"], classes=["cat", "horse"])


def test_only_training_makes_up_an_order(labelled, tmp_path):
    assert labelled(["dog", "cat"], "train").mapping == {"cat": 0, "dog": 1}
    with pytest.raises(ValueError, match=r"classes\.txt"):
        labelled(["dog", "cat"], "test")
    (tmp_path / "classes.txt").write_text("dog\neel\ncat\n")
    assert labelled(["dog", "cat"], "test").labels.tolist() == [0, 2]
    assert labelled(["dog", "cat"], "test", classes=["cat", "dog"]).labels.tolist() == [1, 0]


def test_labels_counted_from_one_are_refused(labelled):
    with pytest.raises(ValueError, match="counted from 1"):
        labelled([1, 3], classes=["a", "b", "c"])
    with pytest.raises(ValueError, match="counted from 1"):
        labelled([1, 2, 3], "train")
    assert labelled([1, 2], classes=["a", "b", "c"]).labels.tolist() == [1, 2]


def test_a_negative_label_is_refused(labelled):
    with pytest.raises(ValueError, match="a label is -1"):
        labelled([0, -1])


def test_stored_names_are_translated(tmp_path):
    file = write_parquet(tmp_path / "set.parquet", noise(2), [0, 2], ["cat", "unused", "dog"])
    data = open_data(file, classes=["dog", "cat"])
    assert (data.labels.tolist(), data.mapping) == ([1, 0], {"cat": 1, "dog": 0})
    with pytest.raises(ValueError, match="'cat' is not among"):
        open_data(file, classes=["car", "bus", "van"])


def test_stored_names_in_the_models_order_may_differ_a_little(tmp_path, imagenet):
    stored = [*imagenet[:517], "crane2", *imagenet[518:]]
    file = write_parquet(tmp_path / "set.parquet", noise(3), [134, 517, 638], stored)
    assert open_data(file, classes=imagenet).labels.tolist() == [134, 517, 638]
