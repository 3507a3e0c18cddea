"""Tests with published weights, which are downloaded once into the usual cache."""

import shutil

import pytest

from cnnreg import Client
from tests.serving import Server
from tests.support import cnnreg


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Exports a network the first time that it is asked for, and gives the registry."""
    folder = tmp_path_factory.mktemp("published")

    def export(network):
        assert cnnreg("export", network, "--registry", folder).stdout == f"{network}:1\n"
        return folder

    yield export
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def client(published, device):
    with Server(published("resnet18"), device=device) as server, Client(server.address) as client:
        yield client
