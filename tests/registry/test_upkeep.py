from datetime import timedelta

import pytest
from sqlalchemy import text

from cnnreg.errors import ConflictError, IntegrityError, NotFoundError, UsageError
from cnnreg.registry import Registry, aliases, upkeep
from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.registry.schema import now
from cnnreg.storage.atomic import partial_name
from tests.registry.support import add, damage, plant, stored

NO_GRACE = timedelta(0)


def gc_after(days, registry, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr(upkeep, "now", lambda: now() + timedelta(days))
        return upkeep.collect_garbage(registry, **options)


def test_a_deleted_version_is_hidden_until_restored(registry):
    add(registry)
    version = add(registry, fingerprint="f")
    registry.attach(version, "accuracy", {"top1": 1})
    upkeep.delete(registry, "model:2")
    assert registry.resolve("model").number == 1
    assert registry.find("model", "f") is None
    assert list(map(str, registry.versions(deleted=True))) == ["model:2"]
    with pytest.raises(NotFoundError, match="cnnreg restore model:2"):
        registry.resolve("model:2")
    assert registry.file(version, CLASSIFIER).exists()  # for a job that resolved it earlier

    assert upkeep.restore(registry, "model:2") == registry.resolve("model") == version
    assert len(registry.attachments(version)) == 1


@pytest.mark.parametrize("reference", ["model", "model@prod"])
def test_delete_takes_only_a_number(registry, reference):
    add(registry)
    with pytest.raises(UsageError, match="by its number"):
        upkeep.delete(registry, reference)


def test_delete_refuses_what_an_alias_needs(registry):
    for _ in range(4):
        add(registry)
    for number, share in [(1, 100), (2, 100), (3, 100), (4, 10)]:
        aliases.move(registry, "model@prod", number, share=share)
    for number, reason in [(2, "would roll back to"), (3, "points at"), (4, "canary")]:
        with pytest.raises(ConflictError, match=reason):
            upkeep.delete(registry, f"model:{number}")
    upkeep.delete(registry, "model:1")
    assert [summary.number for summary in registry.versions()] == [2, 3, 4]


def test_gc_spares_seven_days_and_then_removes_only_what_nothing_uses(registry, monkeypatch):
    kept = add(registry, "other", content=b"shared")
    add(registry, content=b"shared")
    registry.attach(add(registry, content=b"its own"), "accuracy", {})
    upkeep.delete(registry, "model:1")
    upkeep.delete(registry, "model:2")
    plant(registry, "0" * 64, b"orphan")
    plant(registry, partial_name(), b"part")
    plant(registry, "notes.txt")
    before = stored(registry)

    assert gc_after(6.9, registry, monkeypatch) == upkeep.Collected([], 0, 0)
    expected = upkeep.Collected(["model:1", "model:2"], 3, len("its own" + "orphan" + "part"))
    assert gc_after(7.1, registry, monkeypatch, dry_run=True) == expected
    assert stored(registry) == before
    assert gc_after(7.1, registry, monkeypatch) == expected
    assert stored(registry) == {kept.manifest.files[CLASSIFIER].sha256, "notes.txt"}
    with pytest.raises(NotFoundError, match="to restore"):
        upkeep.restore(registry, "model:1")


def test_gc_keeps_the_old_files_of_a_version_deleted_just_now(registry, monkeypatch):
    version = add(registry)
    monkeypatch.setattr(upkeep, "now", lambda: now() + timedelta(30))
    upkeep.delete(registry, "model:1")
    upkeep.collect_garbage(registry)
    upkeep.restore(registry, "model:1")
    assert stored(registry) == {version.manifest.files[CLASSIFIER].sha256}


def test_a_collected_name_takes_new_labels_but_never_an_old_number(registry):
    add(registry)
    upkeep.delete(registry, "model:1")
    with pytest.raises(ConflictError):
        add(registry, labels=("new",))
    upkeep.collect_garbage(registry, NO_GRACE)
    assert add(registry, labels=("new",)).number == 2


def test_an_export_survives_a_gc_between_its_upload_and_its_commit(registry, location, monkeypatch):
    add(registry)
    plant(registry, partial_name())
    store_type, collected = type(registry.store()), []
    real_put = store_type.put

    def put_then_collect(store, source):
        blob = real_put(store, source)
        if not collected:
            collected.append(upkeep.collect_garbage(Registry(location), NO_GRACE))
        return blob

    monkeypatch.setattr(store_type, "put", put_then_collect)
    add(registry)
    assert collected[0].files == 1  # the upload, and not the partial file
    assert upkeep.verify(registry) == upkeep.Verified(versions=2, files=2, problems=[])


def test_verify_names_each_version_of_a_missing_or_altered_file(registry):
    add(registry, content=b"twice")
    twice, once, _whole = add(registry, content=b"twice"), add(registry), add(registry)
    damage(registry, twice, b"twicE")
    damage(registry, once, None)
    report = upkeep.verify(registry)
    assert (report.versions, report.files) == (4, 3)
    assert [(problem.model, problem.file, problem.problem) for problem in report.problems] == [
        ("model:1", CLASSIFIER, "altered"),
        ("model:2", CLASSIFIER, "altered"),
        ("model:3", CLASSIFIER, "missing"),
    ]


@pytest.mark.parametrize(
    "change",
    ["""cnnreg_classes SET content = '[["yes","no"],[]]'""", "cnnreg_versions SET manifest = '{'"],
    ids=["labels", "manifest"],
)
def test_a_damaged_index_row_is_found_and_never_served(registry, change):
    add(registry)
    with registry.database.writing() as connection:
        connection.execute(text(f"UPDATE {change}"))
    for attempt in (lambda: upkeep.verify(registry), lambda: registry.resolve("model")):
        with pytest.raises(IntegrityError, match="model:1"):
            attempt()


def test_a_registry_whose_first_export_died_early_is_whole(registry):
    registry.database.backend.create()
    for _ in range(2):  # without its tables, then with
        assert upkeep.verify(registry) == upkeep.Verified(0, 0, [])
        assert upkeep.collect_garbage(registry) == upkeep.Collected([], 0, 0)
        registry.check_writable()
