import subprocess
import sys

import numpy as np
import pytest
from torch import nn
from toys import Wrapped, linear

import squall
from squall import InputError
from squall.models import exporting, open_model

NET, IMAGES, LABELS = linear(3, count=60)
SHAPE = IMAGES.shape[1:]
WITHOUT_SQUALL = """
import sys
sys.modules["squall"] = None
import numpy as np, onnxruntime, torch

data = np.load("data.npz")
session, graph = onnxruntime.InferenceSession("model.onnx"), torch.export.load("model.pt2").module()
for call in (lambda x: session.run(None, {"images": x})[0], lambda x: graph(torch.from_numpy(x)).detach().numpy()):
    hits = np.stack([call(data["images"]).argmax(1) == data["labels"] for _ in range(64)])
    print(hits.mean(), hits.std(0).max())
"""


def test_an_exported_model_keeps_its_accuracy_in_a_process_without_squall(tmp_path):
    with squall.seeded(0):
        noisy = squall.inject_noise(NET, rank=2, into="both", example=IMAGES[:1])
    model = squall.Ensemble(squall.Smoothing(noisy, 0.1), 3, "majority")
    for name in ("model.pt2", "model.onnx"):
        assert "times its deviation" in squall.export(model, tmp_path / name, SHAPE)
    np.savez(tmp_path / "data.npz", images=IMAGES, labels=LABELS)
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_SQUALL], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    original, rows = squall.score(model, IMAGES, LABELS), np.loadtxt(done.stdout.splitlines())
    assert original.high < 0.95
    assert ((original.low < rows[:, 0]) & (rows[:, 0] < original.high) & (rows[:, 1] > 0.4)).tolist() == [True, True]


def test_an_exported_file_is_a_model_with_the_same_audit(tmp_path):
    model = squall.Smoothing(NET, 0.02)
    model.classes = ["x", "y", "z"]
    squall.export(model, tmp_path / "model.pt2", SHAPE)
    found = open_model(str(tmp_path / "model.pt2"))
    assert (found.classes, found.resize.size) == (model.classes, (6, 5))
    ours, theirs = (squall.audit(each, IMAGES, LABELS, threat=squall.Linf(0.02)) for each in (model, found.module))
    assert theirs.trusted
    assert theirs.robust.value == pytest.approx(ours.robust.value, abs=0.02)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (nn.Sequential(squall.Barrage(1), NET), "ship it with Squall"),
        (Wrapped(lambda x: NET(x + np.random.rand()), NET), "repeat one draw"),
        (Wrapped(lambda x: NET(x if x.mean() > 0.5 else 1 - x), NET), "cannot be exported"),
    ],
)
def test_what_no_graph_can_hold_is_refused_in_one_line(model, words, tmp_path):
    with pytest.raises(InputError, match=words) as refusal:
        squall.export(model, tmp_path / "model.pt2", SHAPE)
    assert "\n" not in str(refusal.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "words"),
    [(NET, "varies otherwise"), (lambda x: squall.Smoothing(NET, 0.1)(x).flip(1), "answers otherwise")],
)
def test_a_file_that_differs_from_the_model_is_not_written(file, words, tmp_path, monkeypatch):
    monkeypatch.setitem(exporting.WRITERS, ".pt2", lambda _, __, path, ___: path.touch() or file)
    with pytest.raises(InputError, match=words):
        squall.export(squall.Smoothing(NET, 0.1), tmp_path / "model.pt2", SHAPE)
    assert not list(tmp_path.iterdir())


def test_no_file_is_overwritten(tmp_path):
    (tmp_path / "model.pt2").write_text("mine")
    with pytest.raises(InputError, match="exists"):
        squall.export(NET, tmp_path / "model.pt2", SHAPE)
