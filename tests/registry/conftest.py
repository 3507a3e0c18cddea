"""One suite, two back ends: tests that take `location` or `registry` run on both."""

import pytest

from cnnreg.registry import Registry


@pytest.fixture(scope="session")
def bucket(s3_server):
    """Shared by every registry of the session, as each keeps to its own prefix."""
    return s3_server.new_bucket()


@pytest.fixture
def shared_location(postgres_server, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("CNNREG_BLOBS", bucket)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    url = postgres_server.new_database()
    yield url
    postgres_server.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture(params=["sqlite-folder", pytest.param("postgres-s3", marks=pytest.mark.integration)])
def location(request, tmp_path, monkeypatch):
    on_servers = request.param == "postgres-s3"
    location = request.getfixturevalue("shared_location") if on_servers else str(tmp_path / "registry")
    monkeypatch.setenv("CNNREG_REGISTRY", location)
    return location


@pytest.fixture
def registry(location):
    registry = Registry(location)
    yield registry
    registry.close()
