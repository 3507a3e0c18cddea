"""Folders and URLs as users give them."""

import os
import shutil
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest

from cnnreg.errors import CnnregError, ConflictError, NotFoundError, UnavailableError, UsageError
from cnnreg.registry import Registry, aliases, upkeep
from cnnreg.registry.manifest import CLASSIFIER
from tests.registry.support import add
from tests.servers import free_ports
from tests.support import CNNREG, ROOT


@pytest.mark.parametrize("name", ["with space", "100%41?mode=ro#x", "модели [1]", "a:b", "me@work", "it's"])
def test_a_folder_may_have_any_name(tmp_path, name):
    folder = tmp_path / name / "registry"
    add(Registry(str(folder)), content=b"graph")
    registry = Registry(folder)
    assert registry.file(registry.resolve("model"), CLASSIFIER).read_bytes() == b"graph"
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_default_is_in_the_data_directory_and_a_tilde_is_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setenv("CNNREG_REGISTRY", "")
    assert Path(str(Registry())).is_relative_to(tmp_path)
    assert str(Registry("~/models")) == str(tmp_path / "models")


def test_reading_creates_nothing(tmp_path):
    assert Registry(tmp_path / "mistyped").versions() == []
    with pytest.raises(CnnregError, match="no registry at"):
        upkeep.verify(Registry(tmp_path / "mistyped"))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "arguments"),
    [
        (upkeep.delete, ["model:1"]),
        (upkeep.restore, ["model:1"]),
        (upkeep.collect_garbage, []),
        (aliases.move, ["model@prod", 1]),
        (aliases.rollback, ["model@prod"]),
        (aliases.remove, ["model@prod"]),
    ],
)
def test_a_change_to_a_mistyped_registry_creates_nothing(tmp_path, change, arguments):
    with pytest.raises(NotFoundError, match=r"no registry at .*mistyped"):
        change(Registry(tmp_path / "mistyped"), *arguments)
    assert list(tmp_path.iterdir()) == []


def test_checking_before_long_work_creates_nothing(tmp_path):
    Registry(tmp_path / "new" / "registry").check_writable()
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    with pytest.raises(UnavailableError, match=r"can't create.*Not a directory"):
        Registry(tmp_path / "file" / "new" / "registry").check_writable()


def test_other_things_in_the_folder_are_left_alone(tmp_path):
    others = [
        tmp_path / "notes.txt",
        tmp_path / "blobs" / ("a" * 64),
        tmp_path / "blobs" / "sha256" / ("b" * 64),
    ]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    registry = Registry(tmp_path)
    upkeep.delete(registry, str(add(registry)))
    assert upkeep.collect_garbage(registry, timedelta(0)).files == 1
    assert all(path.exists() for path in others)


def test_a_copied_folder_is_a_registry_of_its_own(tmp_path):
    add(Registry(tmp_path / "first"))
    copy = Registry(shutil.copytree(tmp_path / "first", tmp_path / "copy"))
    upkeep.delete(copy, "model:1")
    assert upkeep.collect_garbage(copy, timedelta(0)).files == 1
    assert upkeep.verify(Registry(tmp_path / "first")) == upkeep.Verified(1, 1, [])


def test_a_copied_index_does_not_collect_the_originals_files(tmp_path):
    add(Registry(tmp_path))
    backup = shutil.copy(tmp_path / "cnnreg.db", tmp_path / "backup.db")
    add(Registry(tmp_path))
    with pytest.raises(ConflictError, match="is a copy"):
        upkeep.collect_garbage(Registry(f"sqlite:///{backup}"), timedelta(0))


def test_a_file_or_a_foreign_index_is_refused_untouched(tmp_path):
    file = tmp_path / "cnnreg.db"
    file.write_text("not a database, " * 100)
    with pytest.raises(UsageError, match="is a file"):
        Registry(file)
    with pytest.raises(UnavailableError, match="not a database"):
        add(Registry(tmp_path))
    assert file.read_text() == "not a database, " * 100


def test_an_index_that_vanishes_is_an_outage_and_not_an_empty_registry(tmp_path):
    registry = Registry(tmp_path / "registry")
    version = add(registry)
    (tmp_path / "registry").rename(tmp_path / "away")
    for attempt in (Registry.versions, add):
        with pytest.raises(UnavailableError):
            attempt(registry)
    (tmp_path / "away").rename(tmp_path / "registry")
    assert registry.resolve("model") == version


def test_a_read_only_registry_can_be_read_and_says_why_it_cannot_be_written(tmp_path):
    folder = tmp_path / "registry"
    add(Registry(folder))
    for path in [folder, *folder.rglob("*")]:
        path.chmod(path.stat().st_mode & 0o555)
    # Root ignores permissions unless it gives up that right.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if prefix and not shutil.which("setpriv"):
        pytest.skip("root needs setpriv to respect permissions")

    def run(*arguments):
        return subprocess.run(
            [*prefix, *CNNREG, *arguments, "--registry", folder], capture_output=True, text=True
        )

    assert run("pull", "model", tmp_path / "pulled").returncode == 0
    refused = run("alias", "model@prod", "1")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "is read-only" in refused.stderr


FILL_THEN_FREE = """
import contextlib, os, sys
from datetime import timedelta
from cnnreg.registry import Registry, aliases, upkeep
from tests.registry.support import add

def fill():
    with contextlib.suppress(OSError), open(f"{sys.argv[1]}/log", "ab", buffering=0) as log:
        while True:
            log.write(bytes(4096))
    assert os.statvfs(sys.argv[1]).f_bavail == 0

registry = Registry(f"{sys.argv[1]}/registry")
for _ in range(3):
    add(registry, content=os.urandom(2**20))
for change, *arguments in [
    (aliases.move, "model@prod", 1),
    (aliases.move, "model@prod", 2),
    (aliases.rollback, "model@prod"),
    (upkeep.delete, "model:3"),
    (upkeep.collect_garbage, timedelta(0)),
]:
    fill()
    change(registry, *arguments)
assert os.statvfs(sys.argv[1]).f_bavail * os.statvfs(sys.argv[1]).f_frsize >= 2**20
assert upkeep.verify(registry) == upkeep.Verified(2, 2, [])
"""


def test_on_a_full_disk_aliases_move_and_space_can_be_freed(tmp_path):
    mount = 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("a process can't mount a disk of its own here")
    subprocess.run([*on_small_disk, sys.executable, "-c", FILL_THEN_FREE, tmp_path], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://user:hunter2@127.0.0.1:{port}/db",
        "postgres://user:hunter2%40x@127.0.0.1:{port}/db",
        "postgresql://user@127.0.0.1:{port}/db?password=hunter2",
        "postgresql://user:x@hunter2@127.0.0.1:{port}/db",
        "postgresql://user:x/hunter2#?@127.0.0.1:{port}/db",
        "postgresql://user:hunter2/db",
        "postgresql://user:hunter2@127.0.0.1:{port}/db?port=x",
        "postgresql:/user:hunter2@127.0.0.1:{port}/db",
        "user:hunter2@127.0.0.1:{port}/db",
        "'postgresql://user:hunter2@127.0.0.1:{port}/db'",
        "host=127.0.0.1 port={port} password=hunter2",
        "mysql://user:hunter2@127.0.0.1:{port}/db",
        "sqlite://user:hunter2@127.0.0.1/db",
    ],
)
def test_no_error_shows_a_password_and_no_url_becomes_a_folder(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((UsageError, UnavailableError)) as caught:
        add(Registry(template.format(port=free_ports(1)[0])))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert list(tmp_path.iterdir()) == []
