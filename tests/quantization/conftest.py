import pytest

from cnnreg.registry import Registry
from tests.support import picture


@pytest.fixture
def registry(tmp_path):
    return Registry(tmp_path / "registry")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A plain folder of 200 different pictures."""
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(200):
        picture(seed=seed).save(folder / f"{seed}.png")
    return folder
