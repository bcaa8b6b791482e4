import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import squall
from squall.data import ImageSet
from squall.models import open_model
from squall.training.loader import augment, split


@pytest.fixture
def pixels(few):
    return (few[0] * 255).to(torch.uint8), few[1]


@pytest.fixture
def folders(pixels, tmp_path):
    for number, (image, label) in enumerate(zip(*pixels, strict=True)):
        (folder := tmp_path / "images" / ("odd" if label % 2 else "even")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(folder / f"{number}.png")
    return tmp_path / "images"


def test_every_form_of_data_trains_to_the_same_bits(net, pixels, quick, tmp_path, monkeypatch, same_weights):
    images, labels = pixels
    held = squall.train(net, pixels, **quick)
    np.save(tmp_path / "images.npy", images.numpy())
    np.savez(tmp_path / "data.npz", images=images.numpy(), labels=labels.numpy())
    forms = [
        (images / 255, labels.tolist()),
        (np.load(tmp_path / "images.npy", mmap_mode="r"), labels.numpy()),
        tmp_path / "data.npz",
        TensorDataset(images, labels),
        DataLoader(TensorDataset(images, labels), batch_size=7, shuffle=True),
    ]
    for room in (1 << 30, 0):
        monkeypatch.setattr("squall.training.loader.HELD_BYTES", room)
        assert [same_weights(squall.train(net, data, **quick), held) for data in forms] == [True] * len(forms)


def test_data_too_large_to_hold_is_read_a_batch_at_a_time(net, folders, quick, monkeypatch):
    sizes, load = [], ImageSet.load
    monkeypatch.setattr("squall.training.loader.HELD_BYTES", 100)
    monkeypatch.setattr(ImageSet, "read", None)
    monkeypatch.setattr(ImageSet, "load", lambda self, rows: sizes.append(len(rows)) or load(self, rows))
    squall.train(net, folders, **quick)
    assert max(sizes) == 32 and sum(sizes) >= 200


def test_class_folders_of_mixed_sizes_train_and_the_run_knows_its_classes(folders, quick, tmp_path, no_curves):
    Image.new("L", (30, 20)).save(folders / "even" / "large.png")
    with pytest.raises(squall.InputError, match="differ in size"):
        squall.train(None, folders, **quick)
    squall.train(None, folders, size=12, net="resnet8", out=tmp_path / "run", **quick)
    run = open_model(str(tmp_path / "run"))
    assert (run.classes, run.resize.size) == (["even", "odd"], (12, 12))


def test_a_timm_model_gets_a_new_head_and_is_then_adapted_on_loose_images(folders, quick, tmp_path, no_curves):
    settings = quick | {"size": 32, "epochs": 1, "limit": 32, "barrage": 1, "exclude": ["denoise", "zoom"]}
    first, second = tmp_path / "tuned", tmp_path / "adapted"
    squall.train(None, folders, "bart-finetune", net="timm:test_resnet", pretrained=False, out=first, **settings)
    squall.train(None, folders / "odd", "bart-adapt", net=str(first), lr=1e-9, out=second, **settings)
    tuned, adapted = (open_model(str(folder)) for folder in (first, second))
    assert adapted.classes == ["even", "odd"] and adapted.module(torch.rand(1, 3, 32, 32)).shape == (1, 2)
    torch.testing.assert_close(list(adapted.module.parameters()), list(tuned.module.parameters()))


def test_a_loader_that_picks_its_own_images_is_refused(net, few):
    with pytest.raises(squall.InputError, match="shuffles the data itself"):
        squall.train(net, DataLoader(TensorDataset(*few), sampler=SubsetRandomSampler(range(50))))


@pytest.mark.parametrize(
    ("share", "limit", "sizes"),
    [(0.04, None, (48_000, 2_000)), (0.04, 2_400, (2_400, 100)), (0.04, 10**6, (48_000, 2_000)), (0, 10, (10, 0))],
)
def test_the_held_out_split_shrinks_with_the_limit_and_is_never_trained_on(share, limit, sizes):
    training, held = split(50_000, share, limit, seed=0)
    assert (len(training), len(held)) == sizes
    assert len(torch.cat([training, held]).unique()) == sum(sizes) and training.max() > 25_000


def test_augmentation_gives_each_image_one_of_all_the_shifts_and_mirrorings():
    image = torch.rand(1, 2, 8, 9)
    padded = [F.pad(side, (1, 1, 1, 1)) for side in (image, image.flip(3))]
    allowed = torch.cat(
        [p[..., top : top + 8, left : left + 9] for p in padded for top in range(3) for left in range(3)]
    )
    assert torch.equal(augment(image.repeat(300, 1, 1, 1), 0.125, True).unique(dim=0), allowed.unique(dim=0))
    assert torch.equal(augment(image, 0, False), image)
