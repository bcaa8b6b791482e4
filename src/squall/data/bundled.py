"""Real images that need no download."""

import numpy as np
import torch
from torch import Tensor

from squall.core.validation import one_of
from squall.data.splits import SPLITS

TEST_DIGITS = 500


def digits(split: str = "test") -> tuple[Tensor, Tensor]:
    """scikit-learn's handwritten digits: float32 `(N, 1, 8, 8)` images in [0, 1] and int64 `(N,)` labels.

    A fixed shuffle gives 1,297 to "train" and 500 to "test".
    """
    from sklearn.datasets import load_digits

    one_of(SPLITS, split=split)
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.RandomState(0).permutation(len(labels))  # NumPy keeps this generator's stream frozen.
    rows = order[:TEST_DIGITS] if split == "test" else order[TEST_DIGITS:]
    return torch.from_numpy(pixels[rows] / 16).float().view(-1, 1, 8, 8), torch.from_numpy(labels[rows]).long()
