import pytest

from cnnreg.registry import Registry
from tests.training.support import write_stripes


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.setenv("CNNREG_REGISTRY", str(tmp_path / "registry"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Registry()


@pytest.fixture
def stripes(tmp_path):
    return lambda name="stripes", *arguments, **options: write_stripes(tmp_path / name, *arguments, **options)
