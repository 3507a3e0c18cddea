import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

from cnnreg.converters.export import export_network
from cnnreg.converters.importing import Conventions, import_graph
from cnnreg.converters.quantization import quantize
from cnnreg.errors import CnnregError, ConflictError, InputError
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL
from tests.converters.oracles import open_graph, pixels
from tests.importing.graphs import LINEAR, network, weights, zoo_model
from tests.support import LABELS, cnnreg, json_lines, register_tiny, tiny_graph, tiny_weights


def test_the_command_registers_a_copy_that_classifies_like_its_parent(registry, photos, tmp_path):
    register_tiny(registry, default_protocol="ten-crop")
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "broken.jpg").write_bytes(b"")
    done = cnnreg("quantize", "tiny", data, "--json", "--registry", registry)
    [report] = json_lines(done.stdout)
    assert (report["model"], report["parent"]) == ("tiny-int8:1", "tiny:1")
    assert (report["calibration_images"], report["held_out_images"]) == (40, 160)
    assert "broken.jpg: the file is empty" in done.stderr

    def classify(name, tta=None):
        records = json_lines(
            cnnreg(
                "classify",
                name,
                *photos.iterdir(),
                "--json",
                "--registry",
                registry,
                *["--tta", tta] * bool(tta),
            ).stdout
        )
        assert {record["tta"] for record in records} == {tta or "ten-crop"}
        return np.array([record["top"][0]["index"] for record in records])

    assert np.mean(classify("tiny") == classify("tiny-int8")) >= 0.95
    assert np.mean(classify("tiny", "dense") == classify("tiny-int8", "dense")) >= 0.95
    assert report["dense_agreement"] >= 0.95


def test_a_share_is_not_taken_for_a_percentage(photos):
    assert "such as 97" in cnnreg("quantize", "tiny", photos, "--min-agreement", 0.97, expect=2).stderr


def test_quantizing_again_returns_the_version(registry, photos):
    register_tiny(registry)
    first = quantize(registry, "tiny", photos)
    assert quantize(registry, "tiny", photos) == first
    register_tiny(registry, seed=1)
    version, _ = quantize(registry, "tiny", photos, min_agreement=0.9)
    assert (version.number, version.manifest.origin.parent) == (2, "tiny:2")


def test_a_poor_copy_is_not_registered(registry, photos, tmp_path):
    arrays = weights(spread=0.02)
    # One channel that no class heeds takes up the whole 8-bit range.
    arrays["bias"][0], arrays["head"][:, :49] = 3000, 0
    model = zoo_model(12, arrays)
    model.graph.node[2].attribute[0].f = 1e-12  # LRN's alpha
    onnx.save(model, tmp_path / "zoo.onnx")
    import_graph(registry, tmp_path / "zoo.onnx", "zoo", LABELS, Conventions(preset="caffe"))
    with pytest.raises(ConflictError, match=r"agrees with zoo:1 on only .* of 160 held-out images"):
        quantize(registry, "zoo", photos)
    assert registry.versions("zoo-int8") == []
    assert quantize(registry, "zoo", photos, min_agreement=0)[1].agreement < 0.9
    with pytest.raises(ConflictError, match="on only"):
        quantize(registry, "zoo", photos)


@pytest.mark.parametrize("layer", ["filters", "head"])
def test_a_parent_that_gives_nan_is_called_so(registry, photos, tmp_path, layer):
    arrays = tiny_weights()
    arrays[layer][0] = np.nan
    onnx.save(tiny_graph(arrays, convolutional=False), graph := tmp_path / CLASSIFIER)
    registry.register("broken", register_tiny(registry).manifest, {CLASSIFIER: graph})
    with pytest.raises(CnnregError, match="not finite"):
        quantize(registry, "broken", photos)


def test_an_imported_model_can_be_quantized(registry, photos, tmp_path):
    onnx.save(zoo_model(7, weights(spread=0.02)), tmp_path / "zoo.onnx")
    import_graph(registry, tmp_path / "zoo.onnx", "zoo", LABELS, Conventions(preset="caffe"))
    version, report = quantize(registry, "zoo", photos, held_out=100)
    assert (report.held_out_images, list(version.manifest.details)) == (100, ["quantization"])
    assert 0 < report.probability_change < 0.02


def test_an_imported_cnn_gets_both_graphs_in_integers(registry, photos, tmp_path):
    onnx.save(network(LINEAR), tmp_path / "net.onnx")
    parent = import_graph(registry, tmp_path / "net.onnx", "net", LABELS, Conventions(preset="inception"))
    version, _ = quantize(registry, "net", photos, min_agreement=0.9)
    exact, rough = (
        open_graph(registry, each, CONVOLUTIONAL)(pixels(24, 36, 2)) for each in (parent, version)
    )
    for name in ("score_map", "class_maps", "features"):
        assert 0 < np.linalg.norm(rough[name] - exact[name]) < 0.03 * np.linalg.norm(exact[name])
    assert version.manifest.class_grid == parent.manifest.class_grid


def test_a_copy_that_is_poor_only_on_whole_images_is_refused(registry, photos, tmp_path):
    arrays = tiny_weights()
    onnx.save(tiny_graph(arrays, convolutional=False), tmp_path / CLASSIFIER)
    arrays["filters"][0], arrays["head"][:, 0] = 300, 0  # a channel that no class heeds takes up the range
    onnx.save(tiny_graph(arrays, convolutional=True), tmp_path / CONVOLUTIONAL)
    files = {file: tmp_path / file for file in (CLASSIFIER, CONVOLUTIONAL)}
    registry.register("uneven", register_tiny(registry).manifest, files)
    with pytest.raises(ConflictError, match=r"held-out images \(whole\)"):
        quantize(registry, "uneven", photos)


def test_copies_of_an_image_count_once(registry, photos, tmp_path):
    register_tiny(registry)
    (data := tmp_path / "data").mkdir()
    for seed in range(19):
        shutil.copy(photos / f"{seed}.png", data)
        Image.open(photos / f"{seed}.png").save(data / f"{seed}.bmp")
    with pytest.raises(InputError, match="holds 19 different readable images; give at least 20"):
        quantize(registry, "tiny", data)


@pytest.mark.parametrize(
    ("kind", "message"), [("untrained", "is untrained"), ("quantized", "quantized already")]
)
def test_parents_that_make_no_sense(registry, photos, kind, message):
    register_tiny(registry, kind=kind)
    with pytest.raises(ConflictError, match=message):
        quantize(registry, "tiny:1", photos)


@pytest.mark.slow
def test_resnet50_agrees_with_its_parent_on_real_photos(registry, shared_data):
    export_network(registry, "resnet50")
    _, report = quantize(registry, "resnet50", shared_data / "imagenet/images")
    assert report.held_out_images == 400
    assert report.agreement >= 0.97
