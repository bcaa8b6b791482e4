"""An experiment's training and test images."""

from dataclasses import dataclass
from typing import Self

import torch

from squall.core.errors import InputError
from squall.data import ImageSet, Resize, open_data
from squall.runtime.seeding import seeded

TEST_SHARE = 5


@dataclass(frozen=True)
class Splits:
    """Every `test` image has a target."""

    train: ImageSet
    test: ImageSet

    @classmethod
    def open(cls, data: str, resize: Resize | None, classes: list[str] | None, *, trains: bool, seed: int) -> Self:
        """If a classifier `trains` on the data, data without splits must give up a part for testing."""
        train = open_data(data, "train", resize=resize, classes=classes)
        test = open_data(data, "test", resize=resize, classes=classes or train.classes)
        count = len(test.classes or ()) or int(max(train.labels.max(), test.labels.max())) + 1
        if count < 2:
            raise InputError(f"{data} has only one class; the experiments need two or more")
        if trains and train.fingerprint() == test.fingerprint():
            train, test = divided(train)
        if test.targets is None:
            with seeded(seed, "targets"):
                test.targets = (test.labels + torch.randint(1, count, test.labels.shape)) % count
        return cls(train, test)


def divided(images: ImageSet) -> tuple[ImageSet, ImageSet]:
    """Training and test parts, the same for every seed."""
    with seeded(0, "split"):
        order = torch.randperm(len(images))
    # The highest label tells the network how many outputs it needs, so one such image stays in training.
    order = order[(order == images.labels.argmax()).argsort(stable=True)]
    held = max(1, len(images) // TEST_SHARE)
    return images.subset(order[held:].sort().values), images.subset(order[:held].sort().values)
