import pytest

from squall.runtime import seeding
from squall.transforms import kernels


@pytest.fixture(autouse=True)
def _same_draws():
    with seeding.seeded(0):
        yield


@pytest.fixture
def use_tensor_forms(monkeypatch):
    """Call it to make the CPU take the path that other devices take."""
    return lambda: monkeypatch.setattr(kernels, "serve", lambda values: False)
