"""Two databases over one store of files: neither's `gc` may take what the other needs."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import pytest
from sqlalchemy import text

from cnnreg.errors import ConflictError
from cnnreg.registry import Registry, upkeep
from tests.registry.support import add, filesystem
from tests.servers import PostgresServer, program

on_servers = pytest.mark.parametrize(
    "location", [pytest.param("postgres-s3", marks=pytest.mark.integration)], indirect=True
)


def gc(registry, **options):
    return upkeep.collect_garbage(registry, timedelta(0), **options)


def assert_refused(registry, reason):
    for dry_run in (True, False):
        with pytest.raises(ConflictError, match=f"{reason}.*--adopt"):
            gc(registry, dry_run=dry_run)


def as_release_0_1_left_it(registry):
    filesystem(registry).rm(f"{registry.store()}.markers", recursive=True)
    with registry.database.writing() as connection:
        connection.execute(text("UPDATE cnnreg_settings SET home = substring(home FROM '^[0-9]+/[0-9]+')"))


@pytest.fixture
def copy(registry, location, postgres_server):
    """Gives a function that copies the registry's database in one of three ways, and opens the copy."""
    name = location.rpartition("/")[2]

    def make(kind):
        registry.close()
        if kind == "logical":
            postgres_server.execute(f"CREATE DATABASE {name}_copy TEMPLATE {name}")
            return Registry(f"{location}_copy")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cnnreg-server-")))
        clone, data = PostgresServer(folder), folder / "data"
        clone.password, owner = postgres_server.password, data.owner()
        shutil.rmtree(data)
        if kind == "base backup":
            backup = Path(program("initdb")).resolve().with_name("pg_basebackup")
            options = ["-d", postgres_server.url(), "-D", data, "--checkpoint=fast", "--no-sync"]
            subprocess.run([backup, *options], check=True)
        else:
            with postgres_server.stopped():
                shutil.copytree(postgres_server._log.parent / "data", data)
        if os.geteuid() == 0:
            subprocess.run(["chown", "-R", owner, data], check=True)
        clone.start()
        stack.callback(clone.stop)
        return Registry(clone.url(name))

    with ExitStack() as stack:
        yield make


@on_servers
@pytest.mark.parametrize("kind", ["logical", "base backup", "cold copy"])
def test_neither_database_collects_what_the_other_has_added(registry, copy, kind):
    add(registry)
    other = copy(kind)
    add(registry)
    assert_refused(other, "model:2")
    assert gc(registry).files == 0
    add(other)  # the same number, for other files
    assert_refused(registry, "model:2")
    assert upkeep.verify(registry) == upkeep.verify(other) == upkeep.Verified(2, 2, [])

    assert gc(registry, adopt=True, dry_run=True).files == 1
    assert_refused(registry, "model:2")
    assert gc(registry, adopt=True).files == 1
    assert gc(registry).files == 0
    assert upkeep.verify(registry).problems == []


@on_servers
@pytest.mark.parametrize("kind", ["logical", "base backup"])
def test_a_copy_collects_nothing_that_it_has_deleted_until_it_replaces_the_original(registry, copy, kind):
    add(registry)
    add(registry)
    other = copy(kind)
    upkeep.delete(other, "model:1")
    assert_refused(other, "is a copy")
    assert upkeep.verify(registry).problems == []

    assert gc(other, adopt=True).files == 1
    upkeep.delete(registry, "model:2")
    assert_refused(registry, "replaced by a copy")
    assert upkeep.verify(other).problems == []


@on_servers
def test_a_registry_of_release_0_1_is_collected_and_from_then_on_protected(registry, copy):
    add(registry)
    upkeep.delete(registry, str(add(registry)))
    as_release_0_1_left_it(registry)
    assert gc(registry).files == 1
    assert_refused(copy("base backup"), "is a copy")


@on_servers
def test_a_clone_of_a_registry_of_release_0_1_spares_its_later_files(registry, copy):
    add(registry)
    as_release_0_1_left_it(registry)
    clone = copy("base backup")
    add(registry)
    as_release_0_1_left_it(registry)
    assert_refused(clone, "doesn't know the newest files")


@on_servers
def test_a_restart_is_no_copy(registry, postgres_server):
    upkeep.delete(registry, str(add(registry)))
    with postgres_server.stopped():
        registry.close()
    assert gc(registry).files == 1


@pytest.mark.parametrize("marked_by", ["export", "gc"])
def test_an_index_restored_from_a_backup_spares_later_files_until_adopted(tmp_path, marked_by):
    registry = Registry(tmp_path)
    add(registry)
    shutil.copy(tmp_path / "cnnreg.db", tmp_path / "backup")
    add(registry, "later")
    if marked_by == "gc":
        shutil.rmtree(f"{registry.store()}.markers")
        gc(registry)
    shutil.copy(tmp_path / "backup", tmp_path / "cnnreg.db")
    assert_refused(registry, "later:1")
    assert gc(registry, adopt=True).files == 1
