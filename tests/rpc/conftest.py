import grpc
import pytest

from cnnreg import Client, Registry
from cnnreg.protos.classifier_pb2_grpc import ClassifierStub
from tests.serving import Server
from tests.support import register_tiny


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A registry that no test changes."""
    registry = Registry(tmp_path_factory.mktemp("models"))
    register_tiny(registry, seed=1)
    register_tiny(registry, seed=2)
    register_tiny(registry, seed=3, kind="untrained")
    register_tiny(registry, "fixed", convolutional=False)
    return registry


@pytest.fixture(scope="session")
def server(models):
    with Server(models, "--metrics", "127.0.0.1:0") as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return ClassifierStub(channel)
