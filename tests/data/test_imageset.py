import numpy as np
import pytest
import torch
from data.samples import WRITERS, noise, png, put, write_folders, write_npz

from squall import InputError
from squall.data import Resize, digits, open_data


def test_it_is_a_data_set_of_floats_and_ints(tmp_path):
    pairs = list(open_data(write_folders(tmp_path, noise(2), [0, 4])))
    assert [label for _, label in pairs] == [0, 4]
    assert torch.equal(pairs[1][0], torch.from_numpy(noise(2)[1]) / 255)


def test_grey_files_in_a_colour_set_become_rgb(tmp_path):
    grey = noise(1, channels=1)[0]
    data = open_data(write_folders(tmp_path, [grey, noise(1)[0]], [0, 1]))
    assert np.array_equal(data.subset([0]).read([0])[0], grey.repeat(3, 0))


def test_mixed_sizes_need_a_resize(tmp_path):
    write_folders(tmp_path, [noise(1)[0], noise(1, 9, 9)[0]], [0, 1])
    with pytest.raises(InputError, match=r"0/000\.png is 6 x 5 and 1/001\.png is 9 x 9.*--size"):
        open_data(tmp_path).read([1])
    assert open_data(tmp_path, resize=Resize((4, 4))).read([0, 1]).shape == (2, 3, 4, 4)


def test_a_broken_image_spoils_only_its_own_read(tmp_path):
    write_folders(tmp_path, noise(1), [0])
    put(tmp_path / "1/cut.png", png(noise(1)[0])[:70])
    data = open_data(tmp_path)
    assert np.array_equal(data.read([0]), noise(1))
    with pytest.raises(InputError, match=r"1/cut\.png"):
        data.read([1])


def test_threads_keep_the_order(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    images, rows = noise(40, 96, 96, channels=1), np.random.default_rng(0).permutation(40)
    assert np.array_equal(open_data(write_folders(tmp_path, images, [0] * 40)).read(rows), images[rows])


def test_subsets_keep_everything_in_step(tmp_path):
    data = open_data(write_npz(tmp_path / "a.npz", noise(5), range(5), targets=[5, 6, 7, 8, 9]))
    part = data.subset(torch.tensor([4, 1, 3])).subset([2, 0])
    assert (part.names, part.labels.tolist(), part.targets.tolist()) == (["row 3", "row 4"], [3, 4], [8, 9])
    assert np.array_equal(part.read([0, 1]), noise(5)[3:])
    with pytest.raises(InputError, match="whole numbers"):
        data.subset(data.labels > 2)


def test_samples_are_seeded_proportional_and_unbiased(tmp_path):
    labels = [0] * 20 + [1] * 10 + [2] * 9 + [3]
    data = open_data(write_npz(tmp_path / "a.npz", noise(40), labels))
    samples = [data.sample(8, seed) for seed in range(1000)]
    assert samples[0].names == data.sample(8, 0).names != samples[1].names
    for sample in samples:
        assert len(set(sample.names)) == 8
        assert (sample.labels.bincount(minlength=4) - torch.tensor([4, 2, 1.8, 0.2])).abs().max() < 1
    chances = [np.mean([name in sample.names for sample in samples]) for name in data.names]
    assert chances == pytest.approx([0.2] * 40, abs=0.05)
    assert len(data.sample(41, 0)) == 40
    with pytest.raises(InputError, match="limit=0"):
        data.sample(0, 0)


@pytest.mark.parametrize("form", WRITERS)
def test_the_fingerprint_follows_the_data(tmp_path, form):
    source = WRITERS[form](tmp_path, noise(2), [0, 1])
    data = open_data(source)
    seen = [
        data.fingerprint(),
        data.subset([1, 0]).fingerprint(),
        open_data(source, resize=Resize((3, 3))).fingerprint(),
    ]
    assert open_data(source).fingerprint() == seen[0]
    seen.append(open_data(WRITERS[form](tmp_path, noise(2) * 0, [0, 1])).fingerprint())
    assert len(set(seen)) == 4


def test_digits_are_split_for_good():
    (train, _), (test, labels) = digits("train"), digits("test")
    assert (train.shape, test.shape) == ((1297, 1, 8, 8), (500, 1, 8, 8))
    assert (test.dtype, float(test.min()), float(test.max())) == (torch.float32, 0, 1)
    assert len(torch.cat([train, test]).unique(dim=0)) == 1797
    assert labels[:5].tolist() == [2, 8, 2, 6, 6]
