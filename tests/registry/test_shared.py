"""What is particular to PostgreSQL and S3."""

import logging
import os
import random
import shutil
import socket
from datetime import timedelta

import pytest

from cnnreg.errors import ConflictError, UnavailableError, UsageError
from cnnreg.registry import Registry, upkeep
from cnnreg.registry.manifest import CLASSIFIER
from tests.registry.support import add, filesystem
from tests.servers import Server, free_ports
from tests.support import cnnreg

pytestmark = pytest.mark.integration


@pytest.fixture
def location(shared_location):
    return shared_location


def test_the_first_version_settles_where_files_are_kept(location, bucket, tmp_path, monkeypatch):
    monkeypatch.delenv("CNNREG_BLOBS")
    with pytest.raises(UsageError, match="set CNNREG_BLOBS"):
        add(Registry(location))
    Registry(location, str(tmp_path / "mistyped")).check_writable()
    add(Registry(location, f"{bucket}/models/"))
    add(Registry(location))
    assert str(Registry(location).store()).startswith(f"{bucket}/models/")
    assert upkeep.verify(Registry(location)) == upkeep.Verified(2, 2, [])
    with pytest.raises(ConflictError, match=f"keeps its files in {bucket}/models,"):
        add(Registry(location, bucket))


def test_files_may_be_kept_in_a_shared_folder(location, tmp_path):
    version = add(Registry(location, str(tmp_path / "files")))
    assert Registry(location).file(version, CLASSIFIER).is_relative_to(tmp_path / "files")


def test_a_large_file_is_downloaded_once_and_again_if_its_cached_copy_is_altered(registry):
    content = random.Random(0).randbytes(40 * 2**20)  # sent in parts
    version = add(registry, content=content)
    cached = registry.file(version, CLASSIFIER)
    cached.unlink()
    cached.write_bytes(b"altered")
    assert registry.file(version, CLASSIFIER).read_bytes() == content

    filesystem(registry).rm_file(f"{registry.store()}/{cached.name}")
    assert registry.file(version, CLASSIFIER) == cached
    assert [found.problem for found in upkeep.verify(registry).problems] == ["missing"]


def test_the_cache_drops_what_has_long_been_unused(registry):
    versions = [add(registry), add(registry)]
    unused, used = (registry.file(version, CLASSIFIER) for version in versions)
    for path in (unused, used):
        os.utime(path, (0, 0))
    registry.file(versions[1], CLASSIFIER)
    add(registry)
    assert (unused.exists(), used.exists()) == (False, True)


def test_gc_leaves_the_files_of_another_registry_in_the_bucket(registry, postgres_server):
    neighbour = Registry(postgres_server.new_database())
    add(neighbour, content=b"same")
    upkeep.delete(registry, str(add(registry, content=b"same")))
    assert upkeep.collect_garbage(registry, timedelta(0)).files == 1
    assert upkeep.verify(neighbour).problems == []


def test_an_ordinary_role_can_run_a_registry_and_a_reader_can_read_it(location, postgres_server):
    name = location.rpartition("/")[2]
    for role in ("owner", "reader"):
        postgres_server.execute(f"CREATE ROLE {name}_{role} LOGIN PASSWORD '{postgres_server.password}'")
    postgres_server.execute(f"ALTER DATABASE {name} OWNER TO {name}_owner")
    postgres_server.execute(f"GRANT pg_read_all_data TO {name}_reader")
    owner, reader = (Registry(location.replace("tester", f"{name}_{role}")) for role in ("owner", "reader"))
    version = add(owner)
    upkeep.collect_garbage(owner)
    assert reader.resolve("model") == version
    with pytest.raises(ConflictError, match="is read-only"):
        reader.check_writable()


def test_a_database_outage_is_unavailable_and_passes(registry, postgres_server, caplog):
    caplog.set_level(logging.DEBUG)
    version = add(registry)
    registry.file(version, CLASSIFIER)
    with postgres_server.stopped():
        with pytest.raises(UnavailableError, match="tester@127") as caught:
            registry.route("model")
        assert registry.file(version, CLASSIFIER).exists()
    assert registry.resolve("model") == version
    assert postgres_server.password not in f"{caught.value} {registry} {caplog.text}"


class PgBouncer(Server):
    """In transaction mode, with one session of the server for all its clients."""

    def __init__(self, folder, server):
        (self.port,) = free_ports(1)
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port} user=tester password={server.password}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        as_user = ["--user", "nobody"] if os.geteuid() == 0 else []  # it refuses to run as root
        super().__init__(folder, ["pgbouncer", *as_user, "pgbouncer.ini"])

    def probe(self):
        socket.create_connection(("127.0.0.1", self.port)).close()


@pytest.mark.skipif(not shutil.which("pgbouncer"), reason="pgbouncer is not on PATH")
def test_a_registry_works_behind_pgbouncer_in_transaction_mode(location, postgres_server, tmp_path):
    pooler = PgBouncer(tmp_path, postgres_server)
    pooler.start()
    try:
        pooled = location.replace(f":{postgres_server.port}/", f":{pooler.port}/")
        for number, registry in enumerate([Registry(pooled), Registry(pooled)], 1):
            add(registry)
            assert {registry.resolve("model").number for _ in range(10)} == {number}
        upkeep.delete(registry, "model:1")
        assert upkeep.collect_garbage(registry, timedelta(0)).files == 1
    finally:
        pooler.stop()


def test_nothing_is_prepared_in_the_servers_session(registry):
    add(registry)
    for _ in range(10):
        registry.route("model")
    with registry.database.reading() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM pg_prepared_statements").scalar() == 0


def test_a_database_that_never_answers_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(UnavailableError, match="timeout"):
        Registry(f"postgresql://user@127.0.0.1:{silent.getsockname()[1]}/db").versions()


def test_wrong_credentials_and_outages_get_one_line_and_show_no_secret(
    registry, location, postgres_server, tmp_path
):
    add(registry)
    nowhere = f"http://127.0.0.1:{free_ports(1)[0]}"
    for change, cause in [
        ({"CNNREG_REGISTRY": location.replace(postgres_server.password, "hunter2")}, "authentication failed"),
        ({"AWS_SECRET_ACCESS_KEY": "hunter2"}, "signature"),
        ({"AWS_ENDPOINT_URL": nowhere, "AWS_ENDPOINT_URL_S3": nowhere}, "connect"),
    ]:
        error = cnnreg("verify", env={**os.environ, "CNNREG_REGISTRY": location, **change}, expect=1).stderr
        assert cause in error
        assert error.count("\n") == 1
        assert "hunter2" not in error
        assert postgres_server.password not in error
