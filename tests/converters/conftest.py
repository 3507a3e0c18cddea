import shutil

import pytest
import torch

from cnnreg.registry import Registry


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def registry(tmp_path):
    yield Registry(tmp_path / "registry")
    shutil.rmtree(tmp_path)  # the large networks would leave gigabytes


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("CNNREG_WEIGHTS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
