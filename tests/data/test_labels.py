from types import SimpleNamespace

import pytest
import torch
from data.samples import WRITERS, noise, write_csv, write_folders, write_npz, write_parquet

from squall import InputError
from squall.data import open_data
from squall.reports.exports import write_pngs
from squall.runtime.files import write_json

SORTED_AS_TEXT = sorted(map(str, range(12)))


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
    with pytest.raises(InputError, match=options):
        labelled([name], classes=imagenet)


def test_an_unknown_name_gets_a_suggestion(labelled):
    with pytest.raises(InputError, match=r"'horses' is not among .* did you mean 'horse'"):
        labelled(["horses"], classes=["cat", "horse"])


def test_only_training_makes_up_an_order(labelled, tmp_path):
    assert labelled(["dog", "cat"], "train").mapping == {"cat": 0, "dog": 1}
    with pytest.raises(InputError, match=r"classes\.txt"):
        labelled(["dog", "cat"], "test")
    (tmp_path / "classes.txt").write_text("dog\neel\ncat\n")
    assert labelled(["dog", "cat"], "test").labels.tolist() == [0, 2]
    assert labelled(["dog", "cat"], "test", classes=["cat", "dog"]).labels.tolist() == [1, 0]


def test_labels_counted_from_one_are_refused(labelled):
    with pytest.raises(InputError, match="counted from 1"):
        labelled([1, 3], classes=["a", "b", "c"])
    with pytest.raises(InputError, match="counted from 1"):
        labelled([1, 2, 3], "train")
    assert labelled([1, 2], classes=["a", "b", "c"]).labels.tolist() == [1, 2]


def test_a_negative_label_is_refused(labelled):
    with pytest.raises(InputError, match="a label is -1"):
        labelled([0, -1])


def test_stored_names_are_translated(tmp_path):
    file = write_parquet(tmp_path / "set.parquet", noise(2), [0, 2], ["cat", "unused", "dog"])
    data = open_data(file, classes=["dog", "cat"])
    assert (data.labels.tolist(), data.mapping) == ([1, 0], {"cat": 1, "dog": 0})
    with pytest.raises(InputError, match="'cat' is not among"):
        open_data(file, classes=["car", "bus", "van"])


def test_stored_names_in_the_models_order_may_differ_a_little(tmp_path, imagenet):
    stored = [*imagenet[:517], "crane2", *imagenet[518:]]
    file = write_parquet(tmp_path / "set.parquet", noise(3), [134, 517, 638], stored)
    assert open_data(file, classes=imagenet).labels.tolist() == [134, 517, 638]


class TestNumbersAsNames:
    @pytest.fixture(params=["parquet", "npz"])
    def stored(self, request, tmp_path):
        """Images of the classes called 10 and 2."""
        if request.param == "npz":
            return write_npz(tmp_path / "set.npz", noise(2), [2, 4], classes=SORTED_AS_TEXT)
        return write_parquet(tmp_path / "set.parquet", noise(2), [2, 4], SORTED_AS_TEXT)

    def test_they_are_matched_by_name(self, stored):
        assert open_data(stored, classes=list(map(str, range(12)))).labels.tolist() == [10, 2]
        assert open_data(stored, classes=SORTED_AS_TEXT).labels.tolist() == [2, 4]

    def test_only_training_may_take_their_order(self, stored):
        assert open_data(stored, "train").classes == SORTED_AS_TEXT
        with pytest.raises(InputError, match=r"class 2 is called '10'.*classes\.txt"):
            open_data(stored, "test")

    def test_in_their_own_places_they_need_no_class_list(self, tmp_path):
        assert open_data(write_npz(tmp_path / "a.npz", noise(1), [2], classes=[0, 1, 2])).labels.tolist() == [2]

    def test_one_number_is_no_spelling_of_another(self, tmp_path):
        file = write_npz(tmp_path / "a.npz", noise(1), [9], classes=[*range(9), 10])
        with pytest.raises(InputError, match="'10' is not among"):
            open_data(file, classes=list(map(str, range(10))))

    def test_leading_zeros_do_not_turn_them_into_places(self, labelled):
        assert labelled(["02", "10"], classes=[*SORTED_AS_TEXT, "other"]).labels.tolist() == [4, 2]


def test_the_list_beside_the_data_says_what_its_numbers_mean(labelled, tmp_path):
    (tmp_path / "classes.txt").write_text("dog\ncat\n")
    assert labelled([0, 1]).labels.tolist() == [0, 1]
    assert labelled([0, 1], classes=["cat", "dog"]).labels.tolist() == [1, 0]


@pytest.mark.parametrize("form", WRITERS)
def test_ids_are_not_taken_for_a_million_classes(tmp_path, form):
    source = WRITERS[form](tmp_path, noise(2), [1355868, 1355920])
    with pytest.raises(InputError, match=r"1355920 is past the limit of 200,000.*classes\.txt"):
        open_data(source, "train")
    (tmp_path / "classes.txt").write_text("1355920\n1355868\n")
    assert open_data(source, "train").labels.tolist() == [1, 0]


class TestSavedImages:
    @pytest.fixture
    def save(self, tmp_path):
        def save(labels, classes):
            batches = [torch.rand(len(labels), 3, 4, 4)]
            outcomes = SimpleNamespace(labels=torch.tensor(labels))
            result = SimpleNamespace(outcomes=outcomes, about={"classes": classes}, read_adversarial=lambda: batches)
            write_pngs(result, tmp_path / "adversarial")
            return tmp_path / "adversarial"

        return save

    @pytest.mark.parametrize("split", ["train", "test"])
    @pytest.mark.parametrize("classes", [SORTED_AS_TEXT, ["3", "1", "2", "x"], ["=1+1", "a", "a", " b\n"], None])
    def test_labels_read_back_as_audited(self, save, classes, split):
        for audited, reading in [(classes, classes), (classes, None), (None, classes)]:
            assert open_data(save([1, 2, 3], audited), split, classes=reading).labels.tolist() == [1, 2, 3]

    def test_a_background_class_does_not_move_them(self, save, imagenet):
        classes = ["background", *imagenet]
        assert open_data(save([0, 518], classes) / "labels.csv", classes=classes).labels.tolist() == [0, 518]

    def test_another_model_gets_its_own_numbers(self, save):
        assert open_data(save([0, 1], ["cat", "dog"]), classes=["dog", "cat"]).labels.tolist() == [1, 0]

    def test_a_folder_without_the_mark_is_known_by_its_audit(self, save, tmp_path):
        folder = save([2, 4], SORTED_AS_TEXT)
        (folder / "labels.outputs.json").unlink()
        assert open_data(folder).labels.tolist() == [2, 4]
        write_json(tmp_path / "result.json", {"about": {"classes": SORTED_AS_TEXT}})
        assert open_data(folder, classes=SORTED_AS_TEXT).labels.tolist() == [2, 4]


class TestLargerHeads:
    @pytest.fixture
    def wide(self):
        from timm.data import ImageNetInfo

        return ImageNetInfo("imagenet-21k-miil")

    def test_numbers_pass_over_a_background_class_or_are_refused(self, labelled, imagenet):
        classes = ["background", *imagenet]
        assert labelled([0, 999], classes=classes).labels.tolist() == [1, 1000]
        assert labelled([1, 1000], classes=classes).labels.tolist() == [1, 1000]
        with pytest.raises(InputError, match=r"1 could be its 'tench.* or ImageNet-1k's 'goldfish"):
            labelled([1, 999], classes=classes)
        assert labelled([1, 999], classes=[*imagenet, "reject"]).labels.tolist() == [1, 999]

    def test_names_and_ids_pass_over_a_background_class(self, labelled, imagenet, tmp_path):
        classes = ["background", *imagenet]
        assert labelled(["n03126707", "n02012849", "tench"], classes=classes).labels.tolist() == [518, 135, 1]
        stored = [*imagenet[:517], "crane2", *imagenet[518:]]
        file = write_parquet(tmp_path / "set.parquet", noise(2), [134, 517], stored)
        assert open_data(file, classes=classes).labels.tolist() == [135, 518]

    @pytest.mark.parametrize("label", ["teddy", "teddy, teddy bear", "n04399382"])
    def test_a_teddy_bear_is_no_chemise(self, labelled, wide, label):
        with pytest.raises(InputError, match=r"teddy bear\), for which this model has no output"):
            labelled([label], classes=wide.label_descriptions())

    def test_ids_find_their_own_class_and_small_numbers_are_refused(self, labelled, wide):
        ids, classes = ["n03126707", "n02012849"], wide.label_descriptions()
        assert [wide.label_names()[number] for number in labelled(ids, classes=classes).labels] == ids
        with pytest.raises(InputError, match="11,221 outputs"):
            labelled([0, 850], classes=classes)

    @pytest.mark.parametrize(
        ("label", "other"), [("n04399382", "chemise, shimmy, shift, slip, teddy"), ("n02012849", "n03126707")]
    )
    def test_one_shared_word_is_no_match_in_any_model(self, labelled, label, other):
        with pytest.raises(InputError, match="not among"):
            labelled([label], classes=["tench", other])
