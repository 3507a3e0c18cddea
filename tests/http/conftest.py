import httpx
import pytest

from tests.serving import Server, tiny_models


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """A registry that no test changes."""
    return tiny_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="package")
def server(models):
    with Server(models, "--http", "127.0.0.1:0", "--metrics", "127.0.0.1:0") as server:
        yield server


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, timeout=120, verify=False) as client:
        yield client
