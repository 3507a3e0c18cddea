import pytest

from cnnreg.registry import Registry
from cnnreg.service.batch import units
from cnnreg.storage import store
from tests.batch.support import fill
from tests.support import register_tiny


@pytest.fixture
def registry(tmp_path, monkeypatch):
    """Holds tiny:1. The test runs in the folder beside it, and so do the commands that it starts."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("CNNREG_REGISTRY", str(tmp_path / "registry"))
    monkeypatch.setenv("CNNREG_DEVICE", "cpu")
    registry = Registry()
    register_tiny(registry)
    yield registry
    registry.close()


@pytest.fixture
def photos(registry):
    """The names of 60 images in photos/."""
    return fill("photos", 60)


@pytest.fixture(autouse=True)
def _small_units_and_short_pauses(monkeypatch):
    monkeypatch.setattr(units, "TYPICAL_FILES", 8)
    monkeypatch.setattr(store, "RETRY_PAUSES", (0.01, 0.01))
