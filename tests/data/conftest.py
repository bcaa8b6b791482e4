import pytest


@pytest.fixture
def hub_cache(monkeypatch, tmp_path):
    """An empty cache for the `datasets` library, which is kept off the network."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"
