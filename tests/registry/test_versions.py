import hashlib
import pickle
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from cnnreg.errors import ConflictError, IntegrityError, NotFoundError, UsageError
from cnnreg.registry import Registry
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL
from tests.registry.support import MANIFEST, add, damage, stored
from tests.support import LABELS, register_tiny


def test_a_version_comes_back_as_it_went_in(registry, location, tmp_path):
    manifest = replace(
        MANIFEST,
        labels=("café", "猫", 'it\'s; "odd" 100%\0'),
        synsets=("n1", "n2", "n3"),
        details={"training": {"losses": [1.5, 0.25]}},
    )
    (tmp_path / "graph").write_bytes(b"bytes")
    before = datetime.now(UTC)
    made = registry.register("Pets_v1.0", manifest, {CLASSIFIER: tmp_path / "graph"})

    other = Registry(location)
    found = other.resolve("Pets_v1.0")
    assert {found, pickle.loads(pickle.dumps(found))} == {made}
    assert str(found) == "Pets_v1.0:1"
    assert before <= found.created <= datetime.now(UTC)
    assert replace(found.manifest, files={}) == manifest
    assert found.manifest.files[CLASSIFIER].sha256 == hashlib.sha256(b"bytes").hexdigest()
    assert pickle.loads(pickle.dumps(other)).file(found, CLASSIFIER).read_bytes() == b"bytes"


def test_each_name_counts_its_own_versions(registry):
    made = [add(registry, name) for name in ("b", "a", "b", "B")]
    assert list(map(str, made)) == ["b:1", "a:1", "b:2", "B:1"]
    assert list(map(str, registry.versions())) == ["B:1", "a:1", "b:1", "b:2"]
    assert list(map(str, registry.versions("b"))) == ["b:1", "b:2"]
    assert registry.resolve("b") == made[2]
    assert registry.resolve(" b:1\n") == made[0]


def test_making_a_version_again_returns_the_first(registry):
    first = add(registry, fingerprint="same")
    assert add(registry, fingerprint="other").number == 2
    assert add(registry, fingerprint="same") == registry.find("model", "same") == first
    assert registry.find("another", "same") is None


def test_equal_files_are_stored_once(registry):
    register_tiny(registry, "one")
    register_tiny(registry, "two")
    assert len(stored(registry)) == 2


def test_an_untrained_version_is_reached_only_by_its_number(registry):
    register_tiny(registry, kind="untrained")
    with pytest.raises(NotFoundError, match=r"only untrained.*tiny:1"):
        registry.resolve("tiny")
    register_tiny(registry)
    register_tiny(registry, kind="untrained")
    assert registry.resolve("tiny").number == 2
    assert not registry.resolve("tiny:3").manifest.trained
    assert [summary.trained for summary in registry.versions()] == [False, True, False]


def test_what_is_not_found_names_what_exists(registry):
    with pytest.raises(NotFoundError, match="cnnreg export"):
        registry.resolve("model")
    add(registry)
    version = add(registry)
    for reference, message in [
        ("nobody", "the models are: model$"),
        ("nobody@prod", "the models are: model$"),
        ("model:0", "are: 2, 1$"),
        ("model:3", "are: 2, 1$"),
        ("model@prod", "aliases of model are: none$"),
    ]:
        with pytest.raises(NotFoundError, match=message):
            registry.resolve(reference)
    with pytest.raises(NotFoundError, match=f"its files are: {CLASSIFIER}$"):
        registry.file(version, CONVOLUTIONAL)


def test_all_versions_of_a_name_share_their_labels(registry):
    register_tiny(registry)
    registry.check_labels("tiny", list(LABELS))
    with pytest.raises(ConflictError, match="7 classes, not 2"):
        registry.check_labels("tiny", ["a", "b"])
    with pytest.raises(ConflictError, match="class 0 is 'ant', not 'gnu'"):
        register_tiny(registry, labels=LABELS[::-1])
    assert len(registry.versions()) == 1


def test_a_failed_registration_leaves_no_version(registry, tmp_path):
    (tmp_path / "there").write_bytes(b"there")
    with pytest.raises(FileNotFoundError):
        registry.register(
            "model", MANIFEST, {CLASSIFIER: tmp_path / "there", CONVOLUTIONAL: tmp_path / "not"}
        )
    for filename in ("../outside", "manifest.json"):
        with pytest.raises(UsageError, match="can't name a file"):
            registry.register("model", MANIFEST, {filename: tmp_path / "there"})
    assert registry.versions() == []
    assert add(registry).number == 1


@pytest.mark.parametrize("content", [b"altered", None])
def test_a_damaged_file_is_never_loaded_and_registering_it_again_repairs_it(registry, content):
    version = add(registry, content=b"genuine")
    damage(registry, version, content)
    with pytest.raises(IntegrityError, match=r"classifier\.onnx of model:1 is missing or altered"):
        registry.file(version, CLASSIFIER)
    add(registry, content=b"genuine")
    assert registry.file(version, CLASSIFIER).read_bytes() == b"genuine"


def test_measurements_attach_to_one_version(registry):
    first, second = add(registry), add(registry)
    registry.attach(first, "accuracy", {"top1": 0.5})
    registry.attach(first, "accuracy", {"top1": 0.75})
    assert [(found.kind, found.result["top1"]) for found in registry.attachments(first)] == [
        ("accuracy", 0.5),
        ("accuracy", 0.75),
    ]
    assert registry.attachments(second) == []


def test_a_reader_that_came_before_the_registry_sees_it_appear(registry, location):
    assert registry.versions() == []
    version = add(Registry(location), content=b"late")
    assert registry.file(registry.resolve("model"), CLASSIFIER).read_bytes() == b"late"
    assert registry.summary(version).created == version.created
