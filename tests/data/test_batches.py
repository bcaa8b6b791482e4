import numpy as np
import pytest
import torch
from data.samples import noise, picture, write_npz
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset

from squall import InputError
from squall.data import Batches, batches, open_data

BYTES = torch.from_numpy(noise(11))
IMAGES, LABELS = BYTES / 255, torch.arange(11)
PAIRS = TensorDataset(IMAGES, LABELS)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS.tolist(), strict=True)


class Watched(Dataset):
    def __init__(self):
        self.seen = []

    def __len__(self):
        return 11

    def __getitem__(self, index):
        self.seen.append(index)
        return PAIRS[index]


SOURCES = {
    "tensors": (IMAGES, LABELS),
    "flipped arrays": (BYTES.flip(0).numpy()[::-1], np.arange(10, -1, -1)[::-1]),
    "data set": (PAIRS,),
    "pillow dicts": ([{"img": picture(pixels), "label": label} for label, pixels in enumerate(noise(11))],),
    "list of batches": (list(DataLoader(PAIRS, 4)),),
    "stream": (Stream(),),
    "loader": (DataLoader(PAIRS, 3),),
    "shuffling loader": (DataLoader(PAIRS, 3, shuffle=True, drop_last=True),),
    "sampling loader": (DataLoader(PAIRS, 3, sampler=SubsetRandomSampler(range(11))),),
    "streaming loader": (DataLoader(Stream(), 3),),
}


@pytest.mark.parametrize("form", SOURCES)
@settings(derandomize=True, deadline=None, max_examples=15)
@given(size=st.integers(1, 13), skipped=st.sets(st.integers(0, 5)))
def test_every_source_gives_the_same_chunks(form, size, skipped):
    source = Batches(*SOURCES[form], targets=LABELS + 1)
    chunks = list(source.chunks(size, skipped.__contains__))
    assert source.count == (None if form in ("list of batches", "stream", "streaming loader") else 11)
    assert [chunk.number for chunk in chunks] == [n for n in range(len(LABELS.split(size))) if n not in skipped]
    for chunk in chunks:
        assert chunk.start == chunk.number * size
        assert torch.equal(chunk.images, IMAGES.split(size)[chunk.number])
        assert torch.equal(chunk.labels, LABELS.split(size)[chunk.number])
        assert torch.equal(chunk.targets, chunk.labels + 1)


def test_an_image_set_brings_its_targets(tmp_path):
    data = open_data(write_npz(tmp_path / "a.npz", noise(11), LABELS, targets=LABELS + 1))
    last = list(Batches(data).chunks(4))[-1]
    assert torch.equal(last.images, IMAGES[8:])
    assert last.targets.tolist() == [9, 10, 11]


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, 2)])
def test_skipped_chunks_are_not_read(wrap):
    data = Watched()
    source = Batches(wrap(data))
    data.seen.clear()
    list(source.chunks(4, lambda number: number != 1))
    assert data.seen == [4, 5, 6, 7]


def test_a_loader_keeps_its_collation_and_leaves_the_generator_alone():
    def inverted(items):
        return 1 - torch.stack([image for image, _ in items]), [int(label) for _, label in items]

    before = torch.get_rng_state()
    (chunk,) = Batches(DataLoader(PAIRS, 3, shuffle=True, collate_fn=inverted)).chunks(11)
    assert torch.equal(chunk.images, 1 - IMAGES)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_fault_in_the_last_image_is_found_up_front(monkeypatch):
    monkeypatch.setattr(batches, "CHECKED_VALUES", 200)
    with pytest.raises(InputError, match="outside"):
        Batches(torch.cat([IMAGES[:10], IMAGES[10:] - 1]), LABELS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGES,), "no labels"),
        ((IMAGES, LABELS[:3]), r"shape \(3,\)"),
        ((IMAGES[:0], []), "no images"),
        ((IMAGES[0], [0]), "unsqueeze"),
        ((IMAGES.permute(0, 2, 3, 1), LABELS), "channels last"),
        ((PAIRS, LABELS), "leave out the labels"),
        ((PAIRS, None, [1]), "targets have shape"),
        ((Stream(), None, [1]), "more images than the 1 targets"),
        ((Stream(), None, range(12)), "targets have shape"),
        (([],), "no images"),
        ((iter(PAIRS),), "only once"),
        (("photos",), "open_data"),
        ((None,), "NoneType"),
        ((TensorDataset(IMAGES),), r"must be \(image, label\)"),
        ((TensorDataset(IMAGES * 255, LABELS),), "divide them by 255"),
        (([(IMAGES[0], "cat")],), "class numbers"),
        (([(IMAGES[0], 0), (IMAGES[0, :, :2], 0)],), "differ in shape"),
        (([*[PAIRS[0]] * 4, (IMAGES[0, :, :2], 0)],), "differ in shape"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        list(Batches(*arguments).chunks(4))
