import random

import numpy as np
import pytest
import torch

from squall.runtime import files
from squall.runtime.seeding import adopting, fingerprint, seeded


def test_a_stream_repeats_differs_from_others_and_restores_every_generator():
    own = [torch.Generator(), np.random.default_rng(), np.random.RandomState(), random.Random()]

    def draws(*stream):
        with seeded(0, *stream):
            public = [torch.rand(()).item(), np.random.rand(), random.random()]
            return [*public, torch.rand((), generator=own[0]).item(), *(generator.random() for generator in own[1:])]

    with adopting(own):
        before = fingerprint()
        first, again, other = draws("attack", 0), draws("attack", 0), draws("score", 0)
        assert fingerprint() == before
    assert first == again
    assert len({*first, *other}) == 14


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "kept.txt"
    files.write_text(path, "old")
    with pytest.raises(OSError, match="full"), files.replacing(path) as partial:
        partial.write_text("half")
        raise OSError("full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept.txt", "old")]
