"""The cases that `test_fused.py` runs in Triton's interpreter, which must be chosen before Triton is imported."""

import warnings

import pytest
import torch
from transforms.oracle import photos
from transforms.test_agreement import assert_agrees, draw_both_sides_of_each_coin
from transforms.test_fused import FUSED, gradient

from squall.transforms import fused, zoom


@pytest.mark.parametrize("name", FUSED)
def test_agrees_with_the_oracle_and_has_the_hosts_gradient(name, use_tensor_forms, monkeypatch):
    images, params = photos(18, 37, 0.05), draw_both_sides_of_each_coin(name, (32, 32))
    expected = gradient(name, images, params)
    use_tensor_forms()
    monkeypatch.setattr(fused, "serve", lambda values, example: True)
    assert_agrees(name, images, params)
    assert (gradient(name, images, params) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("fault", ["none", "wrong", "crash"])
def test_kernels_serve_only_where_they_agree_with_the_tensor_form(fault, use_tensor_forms, monkeypatch):
    use_tensor_forms()
    monkeypatch.setattr(fused, "EXAMPLE_SHAPE", (2, 3, 8, 12))
    if fault != "none":
        monkeypatch.setattr(fused, "launch", lambda *_, **__: 1 / (fault == "wrong"))
    with warnings.catch_warnings(record=True) as warned:
        assert fused.agrees.__wrapped__(zoom._example, torch.device("cpu")) == (fault == "none")
    assert any("Triton" in str(warning.message) for warning in warned) == (fault != "none")
