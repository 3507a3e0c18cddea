import json

import msgspec
import onnx
import pytest

from cnnreg.converters.importing import import_folder
from cnnreg.errors import CnnregError
from cnnreg.registry import Registry
from cnnreg.registry.blobs import measure_file
from cnnreg.registry.pull import pull
from tests.support import register_tiny


@pytest.fixture
def pulled(tmp_path):
    home = Registry(tmp_path / "home")
    version = register_tiny(home, fingerprint="abc", kind="untrained")
    pull(home, version, tmp_path / "pulled")
    return tmp_path / "pulled", version


def edit(folder, **fields):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_pulled_folder_becomes_the_same_version(registry, pulled):
    folder, version = pulled
    copy = import_folder(registry, folder)
    assert (copy.name, copy.manifest) == (version.name, version.manifest)
    assert import_folder(registry, folder) == copy
    assert str(import_folder(registry, folder, "other")) == "other:1"


@pytest.mark.parametrize("change", [{"scales": [32]}, {"fingerprint": None}])
def test_an_edited_manifest_makes_one_new_version(registry, pulled, change):
    folder, _ = pulled
    import_folder(registry, folder)
    edit(folder, **change)
    assert [import_folder(registry, folder).number for _ in range(2)] == [2, 2]


def keep_weights_elsewhere(folder):
    graph = folder / "classifier.onnx"
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="data")
    edit(folder, files={graph.name: msgspec.to_builtins(measure_file(graph))})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "manifest.json").unlink(), "has no manifest.json"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "not a manifest"),
        (lambda folder: (folder / "convolutional.onnx").unlink(), "missing or altered"),
        (lambda folder: (folder / "classifier.onnx").write_bytes(b"other"), "missing or altered"),
        (lambda folder: edit(folder, format=2, labels=None), "newer release"),
        (lambda folder: edit(folder, labels=["a", "b"]), "check its labels"),
        (lambda folder: edit(folder, files={}), "doesn't fit"),
        (lambda folder: edit(folder, files={"../x": {"sha256": "", "size": 0}}), r"\.\./x"),
        (keep_weights_elsewhere, "keeps data in another file"),
    ],
)
def test_a_damaged_folder_is_refused(registry, pulled, damage, message):
    folder, _ = pulled
    damage(folder)
    with pytest.raises(CnnregError, match=message):
        import_folder(registry, folder)
    assert registry.versions() == []
