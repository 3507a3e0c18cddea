"""What is stored today must open in every later release."""

import shutil
import subprocess
import sys
import time
import uuid
from datetime import timedelta
from pathlib import Path

import onnx
import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, insert, make_url, select, text, update

from cnnreg.errors import ConflictError
from cnnreg.registry import Registry, aliases, history, upkeep
from cnnreg.registry.backends import backend_at
from cnnreg.registry.manifest import CLASSIFIER, Grid
from cnnreg.registry.schema import FORMAT, FORMAT_TABLE, metadata
from tests.registry.support import add, run, stored
from tests.support import CNNREG, register_tiny

# Each was written by the first release of its format. Never make one again: add a folder for each new format.
FORMAT_1, FORMAT_2 = (Path(__file__).parent / f"format-{number}" for number in (1, 2))


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.integration)])
def format_1(request, tmp_path):
    """Where a copy of the fixture is. On PostgreSQL, its rows are in the first migration's tables."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "registry")
    if request.param == "sqlite":
        return str(folder)
    url, tables = request.getfixturevalue("postgres_server").new_database(), MetaData()
    source, target = backend_at(folder).engine, backend_at(url).engine
    with source.connect() as old, target.begin() as new:
        config = Config(attributes={"connection": new})
        config.set_main_option("script_location", "cnnreg.registry:migrations")
        command.upgrade(config, "1")
        new.execute(text("SET LOCAL timezone = 'UTC'; DELETE FROM cnnreg_settings"))
        tables.reflect(old)
        for table in tables.sorted_tables:
            # Without their ids, so that the sequences keep up.
            columns = [each for each in table.c if each.name != "id" or table.name == "cnnreg_settings"]
            if table.name != FORMAT_TABLE:
                new.execute(insert(table), old.execute(select(*columns)).mappings().all())
        place = {"blobs": str(folder / "blobs"), "home": backend_at(url).identity(new)}
        new.execute(update(tables.tables["cnnreg_settings"]).values(place))
    target.dispose()
    return url


def stored_format(registry):
    with registry.database.reading() as connection:
        return int(connection.scalar(text(f"SELECT version_num FROM {FORMAT_TABLE}")))


@pytest.mark.parametrize("migrated", [False, True])
def test_a_registry_of_format_1_opens_whole(format_1, migrated):
    registry = Registry(format_1)
    if migrated:
        assert "from format 1 to 2" in run("migrate", "--registry", format_1).stdout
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
    events = history.events(registry, "tiny")
    assert [(each.action, each.target, each.actor) for each in events if each.alias] == [
        ("move", 1, "fixture"),
        ("move", 2, "fixture"),
        ("canary", 3, "fixture"),
    ]
    assert [(each.action, each.target, each.actor) for each in events if not each.alias] == [
        *(("register", number, None) for number in range(1, 6)),
        ("delete", 5, None),
    ]
    assert events[0].time == registry.resolve("tiny:1").created
    assert history.last_changes(registry) == {"tiny": events[-1].time}
    assert stored_format(registry) == (FORMAT if migrated else 1)  # older servers can follow it until a write

    assert [aliases.rollback(registry, "tiny@prod").target for _ in range(2)] == [2, 1]
    assert upkeep.restore(registry, "tiny:5").number == 5
    assert upkeep.collect_garbage(registry, timedelta(0)).files == 0
    assert register_tiny(registry, labels=manifest.labels).number == 7  # 6 was collected


def test_a_registry_of_format_2_opens_whole(tmp_path):
    registry = Registry(shutil.copytree(FORMAT_2, tmp_path / "registry"))
    assert upkeep.verify(registry) == upkeep.Verified(versions=3, files=3, problems=[])
    route = registry.route("model")
    assert (route.stable.number, route.shadow.number, route.share, route.default_tta) == (
        2,
        3,
        10,
        "adaptive",
    )
    summary = registry.summary(route.stable)
    assert (summary.note, summary.accuracy.top1, route.stable.thresholds) == (
        "the sécond",
        0.75,
        {"adaptive": 0.4},
    )
    assert [each.kind for each in registry.attachments(route.stable)] == ["evaluation", "tuning", "gate"]
    assert [(each.action, each.note) for each in history.events(registry, last=4)] == [
        ("gate passed", None),
        ("move", "better"),
        ("shadow", None),
        ("delete", "unused"),
    ]
    assert [aliases.rollback(registry, "model@prod").default_tta for _ in range(2)] == [
        "adaptive",
        "ten-crop",
    ]


def test_writers_that_meet_format_1_at_once_migrate_it_once_while_a_reader_goes_on(format_1):
    reader, before = Registry(format_1), history.events(Registry(format_1))
    commands = [[*CNNREG, "alias", f"tiny@{name}", "1", "--registry", format_1] for name in "abc"]
    writers = list(map(subprocess.Popen, commands))
    while any(writer.poll() is None for writer in writers):
        assert reader.route("tiny").canary.number == 3
        assert history.events(reader)[: len(before)] == before
        time.sleep(0.02)
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    assert sorted(each.alias for each in history.events(reader)[len(before) :]) == ["a", "b", "c"]


def test_a_write_that_fails_leaves_format_1_as_it_was(format_1):
    registry = Registry(format_1)
    before = registry.versions(), history.events(registry)
    with pytest.raises(ConflictError, match="was expected"):
        aliases.move(registry, "tiny@prod", 1, expect=3)
    assert (stored_format(registry), registry.versions(), history.events(registry)) == (1, *before)


@pytest.mark.integration
@pytest.mark.parametrize("format_1", ["postgres"], indirect=True)
def test_roles_keep_their_privileges_and_only_the_owner_migrates(format_1):
    owner, role = Registry(format_1), f"role_{uuid.uuid4().hex}"
    with owner.database.backend.engine.begin() as connection:
        connection.execute(text(f"CREATE ROLE {role} LOGIN PASSWORD '{role}'"))
        for kind in ("TABLES", "SEQUENCES"):
            connection.execute(text(f"GRANT ALL ON ALL {kind} IN SCHEMA public TO {role}"))
    other = Registry(make_url(format_1).set(username=role, password=role).render_as_string(False))
    assert other.resolve("tiny").number == 2
    with pytest.raises(ConflictError, match="cnnreg migrate"):
        aliases.rollback(other, "tiny@prod")
    owner.database.migrate()
    assert aliases.rollback(other, "tiny@prod").action == "end canary"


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
assert not {{"alembic", "fsspec", "filelock", "psycopg", "numpy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
