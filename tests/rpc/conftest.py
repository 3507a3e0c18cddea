import grpc
import pytest

from cnnreg import Client
from cnnreg.protos.classifier_pb2_grpc import ClassifierStub
from tests.serving import Server, tiny_models


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A registry that no test changes."""
    return tiny_models(tmp_path_factory.mktemp("models"))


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
