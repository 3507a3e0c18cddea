import httpx
import pytest

from cnnreg import Registry
from tests.serving import Server
from tests.support import register_tiny


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """A registry that no test changes."""
    registry = Registry(tmp_path_factory.mktemp("models"))
    register_tiny(registry, seed=1)
    register_tiny(registry, seed=2)
    register_tiny(registry, seed=3, kind="untrained")
    register_tiny(registry, "fixed", convolutional=False)
    return registry


@pytest.fixture(scope="package")
def server(models):
    with Server(models, "--http", "127.0.0.1:0", "--metrics", "127.0.0.1:0") as server:
        yield server


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, timeout=120, verify=False) as client:
        yield client
