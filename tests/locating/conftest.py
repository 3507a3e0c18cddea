import pytest

from cnnreg.registry import Registry
from tests.locating.support import register_spotter


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """Holds `spotter`, which has class maps, and `windows`, which has only a score map."""
    registry = Registry(tmp_path_factory.mktemp("locating"))
    register_spotter(registry, "spotter", class_maps=True)
    register_spotter(registry, "windows", class_maps=False)
    return registry
