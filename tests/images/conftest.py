import pytest


@pytest.fixture
def formats(shared_data):
    return shared_data / "formats"
