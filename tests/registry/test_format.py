"""What is stored today must open in every later release."""

import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import onnx
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from cnnreg.errors import ConflictError
from cnnreg.registry import Registry, aliases, upkeep
from cnnreg.registry.manifest import CLASSIFIER, Grid
from cnnreg.registry.schema import FORMAT, FORMAT_TABLE, metadata
from tests.registry.support import add, stored
from tests.support import register_tiny

# Written by release 0.1. Never make it again: add a folder for each new format instead.
FORMAT_1 = Path(__file__).parent / "format-1"


def test_a_registry_of_format_1_opens_whole(tmp_path):
    registry = Registry(shutil.copytree(FORMAT_1, tmp_path / "registry"))
    assert [(str(found), found.origin, found.aliases) for found in registry.versions()] == [
        ("tiny:1", "file", ()),
        ("tiny:2", "trained", ("prod",)),
        ("tiny:3", "file", ()),
        ("tiny:4", "untrained", ()),
    ]
    assert upkeep.verify(registry) == upkeep.Verified(versions=4, files=3, problems=[])

    route = registry.route("tiny")
    assert (route.stable.number, route.canary.number, route.share) == (2, 3, 10)
    manifest = route.stable.manifest
    assert (manifest.labels, manifest.synsets) == (("ant", "bée"), ("n02219486", "n02206856"))
    assert (manifest.preprocessing.crop, manifest.score_grid) == (32, Grid(stride=4, centre=15.5))
    assert manifest.details == {"training": {"epochs": 3}}
    onnx.checker.check_model(onnx.load(registry.file(route.stable, CLASSIFIER)))
    assert [(found.kind, found.result) for found in registry.attachments(route.stable)] == [
        ("accuracy", {"top1": 0.75})
    ]
    assert registry.find("tiny", "first").number == 1
    assert [(move.action, move.target, move.actor) for move in aliases.history(registry, "tiny")] == [
        ("move", 1, "fixture"),
        ("move", 2, "fixture"),
        ("canary", 3, "fixture"),
    ]

    assert [aliases.rollback(registry, "tiny@prod").target for _ in range(2)] == [2, 1]
    assert upkeep.restore(registry, "tiny:5").number == 5
    assert upkeep.collect_garbage(registry, timedelta(0)).files == 0
    assert register_tiny(registry, labels=manifest.labels).number == 7  # 6 was collected


def test_the_migrations_make_the_schema_that_the_code_uses(registry):
    with registry.database.writing(create=True) as connection:
        context = MigrationContext.configure(connection, opts={"version_table": FORMAT_TABLE})
        assert context.get_current_revision() == str(FORMAT)
        assert compare_metadata(context, metadata) == []


def test_a_newer_format_is_refused_untouched(registry, location):
    add(registry)
    files = stored(registry)
    with registry.database.writing() as connection:
        connection.execute(text(f"UPDATE {FORMAT_TABLE} SET version_num = '{FORMAT + 1}'"))

    def contents():
        with registry.database.backend.engine.connect() as connection:
            tables = [FORMAT_TABLE, *metadata.tables]
            return [connection.execute(text(f"SELECT * FROM {table}")).all() for table in tables]

    before = contents()
    for opened in (registry, Registry(location)):
        for attempt in (Registry.versions, add, upkeep.collect_garbage, Registry.check_writable):
            with pytest.raises(ConflictError, match="upgrade cnnreg"):
                attempt(opened)
    assert (contents(), stored(registry)) == (before, files)


def test_slow_imports_wait_until_they_are_needed(tmp_path):
    add(Registry(tmp_path))
    script = f"""
import sys, cnnreg.registry.references
assert "sqlalchemy" not in sys.modules
from cnnreg.registry import Registry
Registry({str(tmp_path)!r}).check_writable()
assert not {{"alembic", "s3fs", "psycopg", "numpy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
