import pytest

from cnnreg import Registry
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine


@pytest.fixture(scope="session")
def engine(device):
    with Engine(open_backend(device)) as engine:
        yield engine


@pytest.fixture
def registry(tmp_path):
    return Registry(tmp_path / "registry")
